#include "context.h"

#include "frame.h"
#include "geometry.h"
#include "inner_calls.h"
#include "text.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(context) <= sizeof(fr_context_storage), "a context must fit its public storage");

static fr_status fail(fr_context *ctx, const char *format, va_list values) {
    context *self = context_of(ctx);
    /* Only a call latches its first error: a program's context goes on to further calls. */
    if (self->frame && atomic_exchange(&self->failed, true)) return FR_ERROR;
    char message[MESSAGE_SIZE]; /* the values may point into the old message */
    text out = text_in(message, sizeof message);
    if (self->label) text_add(&out, "%s: ", self->label);
    text_add_list(&out, format, values);
    memcpy(self->message, message, out.length + 1);
    return fr_classify(ctx, FR_FAILURE_OTHER, NULL);
}

fr_status fr_classify(fr_context *ctx, fr_failure_kind kind, const char *subject) {
    context_of(ctx)->failure = (fr_failure){kind, subject};
    return FR_ERROR;
}

fr_status pass_error(context *to, const context *from) {
    if (atomic_load(&to->failed)) return FR_ERROR;
    memcpy(to->message, from->message, sizeof to->message);
    to->failure = from->failure;
    return FR_ERROR;
}

static void *take_aligned(context *self, int64_t count, int64_t size, size_t alignment) {
    int64_t bytes;
    void *memory = NULL;
    if (count >= 0 && size >= 0 && !__builtin_mul_overflow(count, size, &bytes) && bytes < INT64_MAX / 2)
        memory = arena_take(&self->arena, (size_t)bytes, alignment);
    if (!memory)
        fr_fail(&self->base, "out of memory for %lld items of %lld bytes", (long long)count, (long long)size);
    return memory;
}

void *take(context *self, int64_t count, size_t size) { return take_aligned(self, count, (int64_t)size, 8); }

static void *scratch(fr_context *ctx, int64_t count, int64_t size) {
    context *self = context_of(ctx);
    if (!self->host->allocates_scratch) return take_aligned(self, count, size, 64);
    fr_tensor memory;
    fr_device cpu = {FR_DEVICE_CPU, -1};
    return allocate_dense(self, &memory, FR_UINT8, FR_INTS(count, size), FR_CONTIGUOUS, cpu) == FR_OK
               ? memory.data
               : NULL;
}

static fr_status own(context *self, const fr_tensor *tensor) {
    owned *entry = take(self, 1, sizeof *entry);
    if (!entry) {
        self->host->release(tensor->handle);
        return FR_ERROR;
    }
    *entry = (owned){self->tensors, *tensor};
    self->tensors = entry;
    return FR_OK;
}

fr_status fr_context_own(fr_context *ctx, void *handle) {
    return own(context_of(ctx), &(fr_tensor){.handle = handle});
}

fr_status allocate_tensor(context *self, fr_tensor *tensor) {
    int64_t bytes = span_bytes(tensor);
    if (bytes < 0) {
        char buffer[256];
        return fr_fail(&self->base, "%s is too large to allocate",
                       show_tensor(buffer, sizeof buffer, tensor));
    }
    FR_TRY(self->host->allocate(&self->base, tensor, bytes));
    give_address(tensor);
    return own(self, tensor);
}

fr_status allocate_dense(context *self, fr_tensor *tensor, fr_dtype dtype, fr_ints sizes, fr_layout layout,
                         fr_device device) {
    FR_TRY(lay_out(&self->base, "a new tensor", tensor, dtype, sizes, layout, FR_NO_INTS));
    tensor->device = device;
    return allocate_tensor(self, tensor);
}

static const fr_tensor *allocate(fr_context *ctx, fr_dtype dtype, fr_ints sizes) {
    context *self = context_of(ctx);
    fr_tensor *tensor = take(self, 1, sizeof *tensor);
    return tensor && allocate_dense(self, tensor, dtype, sizes, FR_CONTIGUOUS, ctx->device) == FR_OK ? tensor
                                                                                                     : NULL;
}

static fr_status copy(fr_context *ctx, const fr_tensor *to, const fr_tensor *from) {
    if (fr_present(to) && fr_present(from) && same_ints(fr_shape(to), fr_shape(from)))
        return copy_tensor(ctx, to, from);
    char first[256], second[256];
    return fr_fail(ctx, "cannot copy %s into %s", show_tensor(first, sizeof first, from),
                   show_tensor(second, sizeof second, to));
}

static const fr_services services = {
    .contract = &contract_services,
    .fail = fail,
    .threads = thread_count,
    .parallel_for = parallel_for,
    .parallel_queue = parallel_queue,
    .scratch = scratch,
    .allocate = allocate,
    .copy = copy,
    .resize = resize_argument,
    .result = result_slot,
    .call = call_service,
    .redispatch = redispatch_service,
    .infer = infer_service,
    .device_state = device_state,
    .watch = watch_report,
    .processor = processor_in_use,
    .loop = run_loop,
    .call_builtin = call_builtin,
    .free_task_results = free_task_results,
    .handle_state = handle_state,
};

void context_start(context *self, const fr_host *host) {
    self->base = (fr_context){.services = &services, .device = {FR_DEVICE_CPU, -1}};
    self->host = host;
    self->frame = NULL;
    self->label = NULL;
    self->arena = (arena){self->first_block, self->first_block + sizeof self->first_block, NULL, false};
    self->tensors = NULL;
    self->borrowed = NULL;
    self->held = NULL;
    atomic_init(&self->failed, false);
    self->failure = (fr_failure){FR_FAILURE_OTHER, NULL};
    self->message[0] = '\0';
}

fr_context *fr_context_init(fr_context_storage *storage, const fr_host *host) {
    context *self = (context *)storage;
    context_start(self, host);
    return &self->base;
}

fr_context *fr_context_new(const fr_host *host) {
    fr_context_storage *storage = aligned_alloc(64, sizeof *storage);
    return storage ? fr_context_init(storage, host) : NULL;
}

void fr_context_clear(fr_context *ctx) {
    context *self = context_of(ctx);
    for (owned *entry = self->tensors; entry; entry = entry->next)
        if (entry->tensor.handle) self->host->release(entry->tensor.handle);
    if (self->borrowed) return_state(self);
    if (self->held) return_handles(self);
    arena_release(&self->arena);
    context_start(self, self->host);
}

void fr_context_free(fr_context *ctx) {
    if (ctx) fr_context_clear(ctx);
    free(ctx);
}

const char *fr_error(const fr_context *ctx) { return ((const context *)ctx)->message; }
fr_failure fr_failure_of(const fr_context *ctx) { return ((const context *)ctx)->failure; }
const fr_host *fr_host_of(const fr_context *ctx) { return ((const context *)ctx)->host; }
