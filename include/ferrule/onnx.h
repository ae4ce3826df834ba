/* Operator libraries in ONNX Runtime 1.17 or newer. Link with -lferrule_hosts -lferrule. */
#ifndef FERRULE_ONNX_H
#define FERRULE_ONNX_H

#include <ferrule/runtime.h>

FR_BEGIN_C

struct OrtApiBase;
struct OrtSessionOptions;

/* Lets the sessions that are made with `options` run the library's operators. `base` is OrtGetApiBase(). */
FR_EXPORT fr_status fr_onnx_register(fr_context *ctx, const struct OrtApiBase *base,
                                     struct OrtSessionOptions *options, const fr_library *library);

/* For a language whose options have only RegisterCustomOpsLibrary. When this thread next gives that the path
 * of libferrule_hosts.so, it registers `library`. */
FR_EXPORT void fr_onnx_choose(const fr_library *library);

FR_END_C

#endif
