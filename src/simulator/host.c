/* A host whose CUDA device is another host's CPU memory, under a different label. */
#include "simulator.h"

static const fr_device CPU = {FR_DEVICE_CPU, -1}, GPU = {FR_DEVICE_CUDA, 0};
static const fr_host *inner;
static const char ARGUMENTS = 0; /* owns their regions */

static fr_status map_tensor(fr_context *ctx, const void *owner, const char *name, fr_tensor *t) {
    int64_t last = 0;
    for (int d = 0; d < t->rank; d++) last += (t->sizes[d] - 1) * t->strides[d];
    const int64_t bytes = fr_numel(t) ? (last + 1) * fr_dtype_size(t->dtype) : 0;
    t->device = GPU;
    return map_region(owner, name, t->data, (size_t)bytes, GLOBAL) ? FR_OK : fr_fail(ctx, "out of memory");
}

static fr_status allocate(fr_context *ctx, fr_tensor *t, int64_t bytes) {
    if (t->device.type != FR_DEVICE_CUDA) return inner->allocate(ctx, t, bytes);
    t->device = CPU;
    FR_TRY(inner->allocate(ctx, t, bytes));
    if (map_tensor(ctx, t->handle, NULL, t) == FR_OK) return FR_OK;
    inner->release(t->handle);
    return FR_ERROR;
}

static void release(void *handle) {
    unmap_regions(handle);
    inner->release(handle);
}

static fr_status copy(fr_context *ctx, const fr_tensor *to, const fr_tensor *from) {
    fr_tensor target = *to, source = *from;
    target.device = source.device = CPU;
    return inner->copy(ctx, &target, &source);
}

static fr_status resize(fr_context *ctx, fr_tensor *t, fr_ints sizes) {
    const bool simulated = t->device.type == FR_DEVICE_CUDA;
    t->device = CPU;
    FR_TRY(inner->resize(ctx, t, sizes));
    return simulated ? map_tensor(ctx, &ARGUMENTS, "a resized out", t) : FR_OK;
}

static fr_status enter_device(fr_context *ctx, void **guard) {
    *guard = NULL;
    ctx->stream = current_stream;
    ctx->stream_id = 1;
    return FR_OK;
}

static void leave_device(void *guard) { (void)guard; }

const fr_host *fr_simulator_host(const fr_host *cpu) {
    static fr_host host;
    inner = cpu;
    host = *cpu;
    host.allocate = allocate;
    host.release = release;
    host.copy = copy;
    host.resize = resize;
    host.enter_device = enter_device;
    host.leave_device = leave_device;
    host.capturing = NULL;
    return &host;
}

static const char *without_optional(const char *type) { return type + (*type == FR_TYPE_OPTIONAL); }

static fr_status move_to_device(fr_context *ctx, const fr_param *param, fr_value *value) {
    const char *type = without_optional(param->type);
    if (value->absent) return FR_OK;
    if (*type == FR_TYPE_DEVICE) value->device = GPU;
    if (*type == FR_TYPE_TENSOR) return map_tensor(ctx, &ARGUMENTS, param->name, &value->tensor);
    if (*type != FR_TYPE_LIST || *without_optional(type + 1) != FR_TYPE_TENSOR) return FR_OK;
    fr_tensor *moved = fr_scratch(ctx, value->tensors.size, sizeof *moved);
    if (!moved) return FR_ERROR;
    for (int64_t i = 0; i < value->tensors.size; i++) {
        moved[i] = value->tensors.data[i];
        FR_TRY(map_tensor(ctx, &ARGUMENTS, param->name, &moved[i]));
    }
    value->tensors.data = moved;
    return FR_OK;
}

fr_status fr_simulator_call(fr_context *ctx, const fr_op *op, const fr_value *in, int count, fr_value *out) {
    if (!op->kernels[FR_BACKEND_CUDA] || count != op->argument_count)
        return ctx->services->call(ctx, op, in, count, out);
    fr_value moved[FR_MAX_PARAMS];
    fr_status status = FR_OK;
    (void)fr_simulator_finding();
    for (int i = 0; i < count && status == FR_OK; i++) {
        moved[i] = in[i];
        status = move_to_device(ctx, &op->arguments[i], &moved[i]);
    }
    if (status == FR_OK) status = ctx->services->call(ctx, op, moved, count, out);
    unmap_regions(&ARGUMENTS);
    return pending_finding() ? fr_fail(ctx, "%s: %s", op->label, pending_finding()) : status;
}
