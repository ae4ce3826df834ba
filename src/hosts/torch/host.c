/* PyTorch as a host: its threads, allocator and version counters. */
#include "bridge.h"

/* A storage can be shrunk under its tensors, which PyTorch's own kernels then read past. */
static bool storage_holds(void *handle, const fr_tensor *t) {
    int64_t last, bytes;
    if (fr_numel(t) == 0 || shim.aoti_torch_get_storage_offset(handle, &last) ||
        shim.aoti_torch_get_storage_size(handle, &bytes))
        return true;
    for (int d = 0; d < t->rank; d++) last += (t->sizes[d] - 1) * t->strides[d];
    return last < elements_in(bytes, t);
}

const char *read_tensor(void *handle, bool written, fr_tensor *t) {
    *t = (fr_tensor){0};
    bool defined = false;
    if (shim.aoti_torch_is_defined(handle, &defined) || !defined) return NULL;
    int64_t rank;
    int32_t dtype, layout, device;
    if (shim.aoti_torch_get_layout(handle, &layout) || layout != shim.strided_layout ||
        shim.aoti_torch_get_dim(handle, &rank) || shim.aoti_torch_get_sizes(handle, &t->sizes) ||
        shim.aoti_torch_get_strides(handle, &t->strides) || shim.aoti_torch_get_dtype(handle, &dtype) ||
        shim.aoti_torch_get_device_type(handle, &device) ||
        shim.aoti_torch_get_device_index(handle, &t->device.index))
        return "must be an ordinary strided tensor, not a sparse, nested or opaque one";
    t->rank = (int32_t)rank;
    t->dtype = dtype_from_torch(dtype);
    t->device.type = device_from_torch(device);
    t->handle = handle;
    if (t->dtype == FR_NO_DTYPE) return "has a dtype that Ferrule does not support, such as a quantized one";
    /* Asking for a const pointer keeps a copy-on-write tensor shared. */
    if ((written ? shim.torch_get_mutable_data_ptr : shim.torch_get_const_data_ptr)(handle, &t->data))
        return "has no memory that a kernel can reach";
    return storage_holds(handle, t) ? NULL : "reaches past the end of its storage";
}

bool call_aten(const char *name, void *self, boxed *stack, void **result) {
    void *handle;
    if (shim.aoti_torch_new_tensor_handle(self, &handle)) return false;
    stack[0] = box_pointer(handle);
    if (shim.torch_call_dispatcher(name, "", stack, TORCH_ABI)) return false;
    *result = unbox_pointer(stack[0]);
    return true;
}

static int threads(void) {
    uint32_t count = 1;
    shim.torch_get_num_threads(&count);
    return (int)count;
}

typedef struct team {
    void (*run)(void *data, int worker);
    void *data;
} team;

static void run_workers(int64_t begin, int64_t end, void *data) {
    const team *t = data;
    for (int64_t worker = begin; worker < end; worker++) t->run(t->data, (int)worker);
}

static void parallel(int workers, void (*run)(void *data, int worker), void *data) {
    shim.torch_parallel_for(0, workers, 1, run_workers, &(team){run, data});
}

static void release(void *handle) { shim.aoti_torch_delete_tensor_object(handle); }

static fr_status refuse_allocation(fr_context *ctx, fr_device device, int64_t bytes) {
    fr_fail(ctx, "cannot allocate a tensor of %lld bytes: %s", (long long)bytes, shim_error());
    if (device.type != FR_DEVICE_CPU) python_observe_allocation(ctx, device, bytes);
    return FR_ERROR;
}

static fr_status allocate(fr_context *ctx, fr_tensor *t, int64_t bytes) {
    int32_t index = t->device.type == FR_DEVICE_CPU ? -1 : t->device.index;
    if (shim.aoti_torch_empty_strided(t->rank, t->sizes, t->strides, shim.dtypes[t->dtype],
                                      device_to_torch(t->device.type), index, &t->handle))
        return refuse_allocation(ctx, t->device, bytes);
    if (shim.torch_get_mutable_data_ptr(t->handle, &t->data) == 0 && (t->data || bytes == 0)) return FR_OK;
    release(t->handle);
    return fr_fail(ctx, "the device gave a tensor with no memory that a kernel can reach");
}

void *wrap_tensor(const fr_tensor *t) {
    void *handle = NULL;
    fr_tensor whole;
    if (t->handle && !read_tensor(t->handle, false, &whole) && whole.dtype == t->dtype) {
        int64_t shift = whole.data ? elements_in((char *)t->data - (char *)whole.data, t) : 0;
        return shim.aoti_torch__reinterpret_tensor(t->handle, t->rank, t->sizes, t->strides, shift, &handle)
                   ? NULL
                   : handle;
    }
    return shim.aoti_torch_create_tensor_from_blob(t->data, t->rank, t->sizes, t->strides, 0,
                                                   shim.dtypes[t->dtype], device_to_torch(t->device.type),
                                                   t->device.index, &handle)
               ? NULL
               : handle;
}

static fr_status copy(fr_context *ctx, const fr_tensor *to, const fr_tensor *from) {
    void *target = wrap_tensor(to), *source = target ? wrap_tensor(from) : NULL;
    fr_status status = source && shim.aoti_torch_copy_(target, source, 0) == 0
                           ? FR_OK
                           : fr_fail(ctx, "cannot copy a tensor: %s", shim_error());
    if (source) release(source);
    if (target) release(target);
    return status;
}

static fr_status resize(fr_context *ctx, fr_tensor *t, fr_ints sizes) {
    boxed stack[3] = {0};
    void *same;
    FR_TRY(box(&(site){.ctx = ctx}, "[i", &(fr_value){.ints = sizes}, &stack[1]));
    if (!call_aten("aten::resize_", t->handle, stack, &same)) {
        fr_fail(ctx, "cannot resize an out tensor: %s", shim_error());
        return refuse_allocation(ctx, t->device, fr_product(sizes) * fr_dtype_size(t->dtype));
    }
    release(same);
    const char *problem = read_tensor(t->handle, true, t);
    return problem ? fr_fail(ctx, "a resized tensor %s", problem) : FR_OK;
}

/* An empty view reports no data, so the address comes from a one-element view of the storage's start. */
static const void *storage(const fr_tensor *t) {
    int64_t offset, bytes;
    void *start, *data = NULL;
    if (shim.aoti_torch_get_storage_size(t->handle, &bytes) || bytes == 0 ||
        shim.aoti_torch_get_storage_offset(t->handle, &offset) ||
        shim.aoti_torch__reinterpret_tensor(t->handle, 0, &offset, &offset, -offset, &start))
        return NULL;
    shim.torch_get_const_data_ptr(start, &data);
    release(start);
    return data;
}

/* Declaring Tensor(a!) does not bump the version counter. Copying a tensor onto itself does, moves no data,
 * and refuses what PyTorch would refuse to write in place. */
static fr_status will_write(fr_context *ctx, const char *name, const fr_tensor *t) {
    if (!t->handle || shim.aoti_torch_copy_(t->handle, t->handle, 0) == 0) return FR_OK;
    return fr_fail(ctx, "%s cannot be written in place: %s", name, shim_error());
}

const fr_host torch_host = {
    .size = sizeof torch_host,
    .threads = threads,
    .parallel = parallel,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .resize = resize,
    .storage = storage,
    .will_write = will_write,
    .enter_device = enter_device,
    .leave_device = leave_device,
    .capturing = capturing,
    .check_interrupt = python_check_signals,
};
