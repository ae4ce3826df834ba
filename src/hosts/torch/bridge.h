/* The bridge between PyTorch's dispatcher and the runtime. */
#ifndef FERRULE_TORCH_BRIDGE_H
#define FERRULE_TORCH_BRIDGE_H

#include "shim.h"

#include <ferrule/engine.h>
#include <ferrule/libtorch.h>
#include <ferrule/program.h>

/* host.c */
extern const fr_host torch_host;

/* Fills in `t` from a handle that it then borrows. Returns what is wrong with the tensor, or NULL. */
const char *read_tensor(void *handle, bool written, fr_tensor *t);

/* A new handle with exactly the geometry of `t`, which a contract or a kernel may have changed; or NULL. */
void *wrap_tensor(const fr_tensor *t);

/* Calls an ATen operator whose first argument and only result are tensors. `stack[0]` is filled in here. */
bool call_aten(const char *name, void *self, boxed *stack, void **result);

/* devices.c */
fr_status enter_device(fr_context *ctx, void **guard);
void leave_device(void *guard);
bool capturing(fr_context *ctx);

/* boxing.c */

typedef struct site {
    fr_context *ctx;
    const fr_op *op;
    const fr_param *param;
} site;

/* Consumes `value`, even on failure. What `out` points to belongs to the context. */
fr_status unbox(const site *at, const char *type, boxed value, fr_value *out);
fr_status box(const site *at, const char *type, const fr_value *value, boxed *out);
void discard(const char *type, boxed value);

static inline boxed box_pointer(const void *pointer) { return (boxed)(uintptr_t)pointer; }
/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
static inline void *unbox_pointer(boxed value) { return (void *)(uintptr_t)value; }

static inline int64_t elements_in(int64_t bytes, const fr_tensor *t) {
    return bytes / fr_max(fr_dtype_size(t->dtype), 1);
}

/* python.c */
extern _Thread_local bool failed_in_python; /* this thread's latest call did */
fr_status python_check_signals(fr_context *ctx);
void python_observe_allocation(fr_context *ctx, fr_device device, int64_t bytes);

/* trampolines.c. PyTorch gives a kernel no data of its own, so each slot has a function of its own. */
enum { SLOT_COUNT = 4096 };
boxed_kernel trampoline_for(int slot);

/* dispatch.c */
extern const fr_host *host_in_use;
typedef fr_status (*op_caller)(fr_context *ctx, const fr_op *op, const fr_value *in, int count,
                               fr_value *out);
/* Unboxes, calls and boxes, or raises. */
void run_boxed(boxed *stack, const fr_host *host, const fr_op *op, op_caller caller);
void run_slot(boxed *stack, int slot);

/* programs.c */
void run_program(boxed *stack, uint64_t arguments, uint64_t results);

/* schedule.c */
int scheduled_threads(void);
void scheduled_parallel(int workers, void (*run)(void *data, int worker), void *data);

/* What the Python package calls. */

FR_EXPORT const fr_host *fr_torch_host(void);
FR_EXPORT fr_status fr_torch_start(fr_context *ctx);

/* These take a Python callable of three integers, the first of which is the context. A hook also gets the
 * event, and 0 before the call or 1 after it. */
FR_EXPORT int64_t fr_python_add_hook(void *callable, bool has_before, bool has_after);
FR_EXPORT fr_status fr_python_run_hooked(fr_context *ctx, const fr_op *op, const fr_value *in,
                                         const fr_value *out, void *body);
/* PyTorch's C ABI loses torch.OutOfMemoryError. The callable gets the device and the bytes, and may raise it.
 */
FR_EXPORT void fr_python_observe_allocations(void *callable);

/* With the GIL held: sets the exception that failed this thread's latest call, if one did. */
FR_EXPORT void fr_python_raise_cause(void);

/* With the GIL held: the first of these facts, from `begin`, that does not hold; or `end`. */
FR_EXPORT int64_t fr_python_check_facts(const void *facts, void *tags, int64_t begin, int64_t end);

/* Sends later calls through `caller`, with a host that `wrap` makes of the usual one. NULLs end that. */
typedef const fr_host *(*host_wrapper)(const fr_host *host);
FR_EXPORT void fr_torch_intercept(host_wrapper wrap, op_caller caller);

/* A DLManagedTensor of `bytes` bytes on the PrivateUse1 device, or NULL if the allocator has none. */
FR_EXPORT void *fr_torch_device_memory(const fr_allocator *allocators, int32_t device, int64_t bytes);

/* Guards later allocations with `byte`, or stops for -1. Gives the overruns found since the last call. */
FR_EXPORT int64_t fr_torch_guard(int byte);

/* While allocations are guarded, every loop is split among so many workers, which run in this way. */
typedef enum fr_schedule { FR_IN_ORDER, FR_IN_REVERSE, FR_LOCKSTEP } fr_schedule;
FR_EXPORT void fr_torch_schedule(int threads, fr_schedule order);

/* PyTorch's ABI cannot turn a handle into a Python object or back, but an operator call does both. These
 * register kernels for ns::borrow(int fr_tensor_address) -> Tensor and ns::lend(Tensor t) -> int, and for
 * ns::run. */
FR_EXPORT fr_status fr_torch_register_handle_ops(fr_context *ctx, const char *ns);

/* The first program of an image, for ns::run. It takes over the image, and the handles from `lend` of the
 * weights, which are the program's last inputs. If it gives NULL, it has freed them. */
FR_EXPORT void *fr_torch_hold_program(fr_image *image, void *const *weights, int64_t count);
FR_EXPORT void fr_torch_drop_program(void *program);

/* Describes a tensor from `lend`, and has the context own the handle. An error starts with `subject`. */
FR_EXPORT fr_status fr_torch_adopt(fr_context *ctx, const char *subject, void *handle, fr_tensor *t);

fr_status run_held(fr_context *ctx, void *program, fr_tensors given, fr_ints numbers, fr_tensors *results);

/* decoder.c */
typedef struct fr_bound_program {
    void *program;
    int64_t input_count, number_count;
    const fr_tensor *inputs;
    const int64_t *arguments; /* for each input, which of the batch's it is, or -1 */
    const int64_t *numbers;   /* each is itself, or ~(2 * argument + dimension) for a size */
} fr_bound_program;

typedef struct fr_torch_decoder {
    fr_status (*in_python)(fr_batch *batch);
    int64_t vocabulary, program_count;
    const fr_bound_program *programs;
} fr_torch_decoder;

FR_EXPORT fr_status fr_torch_step(fr_batch *batch);

#endif
