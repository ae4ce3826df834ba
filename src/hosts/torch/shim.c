#include "shim.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

torch_shim shim;

static int32_t constant(void *library, const char *prefix, const char *name) {
    char symbol[64];
    int32_t (*getter)(void);
    (void)snprintf(symbol, sizeof symbol, "aoti_torch_%s_%s", prefix, name);
    return find_symbol(library, symbol, &getter) ? getter() : -1;
}

#define FIND_OPTIONAL(result, name, parameters) find_symbol(library, #name, &shim.name);

/* In the order of the loader's own search, so that this is the copy that PyTorch calls. */
static bool find_as_linked(void *library, const char *name, void *function) {
    return find_symbol(dlopen(NULL, RTLD_NOW), name, function) || find_symbol(library, name, function);
}

static void find_in_runtime(void *library, const char *prefix, const char *name, void *function) {
    char symbol[64];
    (void)snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
    find_as_linked(library, symbol, function);
}

static void find_cuda(const char *file, const char *prefix) {
    void *library = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
    if (!library) return;
    SHIM_CUDA(FIND_OPTIONAL)
    find_in_runtime(library, prefix, "GetDevice", &shim.get_device);
    find_in_runtime(library, prefix, "StreamIsCapturing", &shim.stream_is_capturing);
}

fr_status shim_load(fr_context *ctx) {
    void *library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
    if (!library) return fr_fail(ctx, "libtorch_cpu.so is not loaded; import torch first");
#define FIND_REQUIRED(result, name, parameters)                                                              \
    if (!find_symbol(library, #name, &shim.name))                                                            \
        return fr_fail(ctx, "Ferrule needs PyTorch 2.10 or newer; this one has no %s", #name);
    SHIM_REQUIRED(FIND_REQUIRED)
    SHIM_OPTIONAL(FIND_OPTIONAL)
    if (!find_as_linked(library, "_Znwm", &shim.operator_new) ||
        !find_as_linked(library, "_ZdlPv", &shim.operator_delete))
        return fr_fail(ctx, "cannot find the C++ allocator that PyTorch uses");
    find_symbol(library, "_ZN3c1033is_privateuse1_backend_registeredEv", &shim.has_private_use_backend);
    find_cuda("libtorch_cuda.so", "cuda");
    find_cuda("libtorch_hip.so", "hip");

    static const char *const devices[FR_DEVICE_OTHER] = {"cpu", "cuda", "privateuse1", "meta", "xpu", "mps"};
    for (int i = 0; i < FR_DEVICE_OTHER; i++) shim.devices[i] = constant(library, "device_type", devices[i]);
    for (int i = 0; i < FR_DTYPE_END; i++)
        shim.dtypes[i] = constant(library, "dtype", fr_dtype_name((fr_dtype)i));
    shim.strided_layout = constant(library, "layout", "strided");
    return FR_OK;
}

const char *shim_error(void) {
    if (!shim.torch_exception_get_what_without_backtrace)
        return "PyTorch refused (releases before 2.13 do not say why)";
    return shim.torch_exception_get_what_without_backtrace();
}

fr_dtype dtype_from_torch(int32_t code) {
    if (code == shim.dtypes[FR_FLOAT32]) return FR_FLOAT32;
    for (int i = 1; i < FR_DTYPE_END; i++)
        if (shim.dtypes[i] == code) return (fr_dtype)i;
    return FR_NO_DTYPE;
}

fr_device_type device_from_torch(int32_t code) {
    for (int i = 0; i < FR_DEVICE_OTHER; i++)
        if (shim.devices[i] == code) return (fr_device_type)i;
    return (fr_device_type)(FR_DEVICE_OTHER + code);
}

int32_t device_to_torch(fr_device_type type) {
    return type < FR_DEVICE_OTHER ? shim.devices[type] : (int32_t)type - FR_DEVICE_OTHER;
}
