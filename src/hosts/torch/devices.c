/* Device guards and streams. PyTorch's generic ones follow the process's one accelerator, which is the
 * PrivateUse1 back end if there is one, so CUDA gets its own. */
#include "bridge.h"

#include <stdatomic.h>

/* A guard is a pointer of PyTorch's, and its lowest bit says whose it is. */
enum { CUDA_GUARD = 1 };

static bool is_accelerator(fr_device device) {
    return device.type == FR_DEVICE_PRIVATE_USE1 || !shim.has_private_use_backend ||
           !shim.has_private_use_backend();
}

static bool find_generic_stream(fr_context *ctx, void **native) {
    /* PyTorch takes milliseconds to say that a back end has none, so it is asked only once. */
    static atomic_bool lacks_native_streams;
    void *stream;
    if (shim.aoti_torch_get_current_stream(ctx->device.index, &stream)) return false;
    shim.aoti_torch_stream_id(stream, &ctx->stream_id);
    if (native && shim.torch_stream_native_handle && !atomic_load(&lacks_native_streams) &&
        shim.torch_stream_native_handle(stream, native)) {
        *native = NULL;
        atomic_store(&lacks_native_streams, true);
    }
    shim.aoti_torch_delete_stream(stream);
    return true;
}

static fr_status enter_cuda(fr_context *ctx, void **guard) {
    if (!shim.aoti_torch_create_cuda_guard || !shim.aoti_torch_get_current_cuda_stream)
        return fr_fail(ctx, "cannot run on a CUDA device, since this build of PyTorch has no CUDA");
    if (ctx->device.index < 0 && (!shim.get_device || shim.get_device(&ctx->device.index)))
        return fr_fail(ctx, "cannot find the current CUDA device");
    /* To CUDA, NULL is the default stream: running there by mistake would race. */
    if (shim.aoti_torch_get_current_cuda_stream(ctx->device.index, &ctx->stream))
        return fr_fail(ctx, "cannot get the stream of cuda:%d: %s", ctx->device.index, shim_error());
    if (shim.aoti_torch_create_cuda_guard(ctx->device.index, guard))
        return fr_fail(ctx, "cannot make cuda:%d current: %s", ctx->device.index, shim_error());
    *guard = (char *)*guard + CUDA_GUARD;
    /* PyTorch numbers a stream that is not from its own pool by its address, too. */
    if (!ctx->stream || !is_accelerator(ctx->device) || !find_generic_stream(ctx, NULL))
        ctx->stream_id = (int64_t)(intptr_t)ctx->stream;
    return FR_OK;
}

fr_status enter_device(fr_context *ctx, void **guard) {
    if (ctx->device.type == FR_DEVICE_CUDA) return enter_cuda(ctx, guard);
    if (ctx->device.type == FR_DEVICE_META) return fr_fail(ctx, "a kernel cannot run on the meta device");
    if (!is_accelerator(ctx->device))
        return fr_fail(ctx, "cannot make this device current in a process that has a PrivateUse1 back end");
    if ((ctx->device.index < 0 && shim.aoti_torch_get_current_device_index(&ctx->device.index)) ||
        shim.aoti_torch_create_device_guard(ctx->device.index, guard))
        return fr_fail(ctx, "cannot make the device current: %s", shim_error());
    if (find_generic_stream(ctx, &ctx->stream)) return FR_OK;
    fr_fail(ctx, "cannot get the device's stream: %s", shim_error());
    leave_device(*guard);
    return FR_ERROR;
}

void leave_device(void *guard) {
    if ((uintptr_t)guard & CUDA_GUARD)
        shim.aoti_torch_delete_cuda_guard((char *)guard - CUDA_GUARD);
    else if (guard)
        shim.aoti_torch_delete_device_guard(guard);
}

/* The default stream cannot be captured. */
bool capturing(fr_context *ctx) {
    int status = 0;
    return ctx->stream && ctx->device.type == FR_DEVICE_CUDA && shim.stream_is_capturing &&
           shim.stream_is_capturing(ctx->stream, &status) == 0 && status != 0;
}
