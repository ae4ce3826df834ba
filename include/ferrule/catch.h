/* The build compiles this file by itself into a library that has C++ sources. Do not include it. */
#include <ferrule/library.h>

#ifdef __cplusplus
#include <exception>

fr_status fr_catch(fr_context *ctx, fr_kernel run, const void *data) {
    try {
        return run(ctx, data);
    } catch (const std::exception &error) {
        return fr_fail(ctx, "%s", error.what());
    } catch (...) {
        return fr_fail(ctx, "the kernel threw something that is not a std::exception");
    }
}
#endif
