/* One call in progress. */
#ifndef FERRULE_RUNTIME_FRAME_H
#define FERRULE_RUNTIME_FRAME_H

#include "context.h"

/* A tensor argument, or one tensor of a list. */
typedef struct operand {
    const fr_param *param;
    int64_t element;             /* its place in the list, or -1 */
    fr_tensor *given;            /* as the caller passed it */
    fr_tensor *seen;             /* the kernel's field */
    const fr_view *view;         /* what the contract asked for, or NULL */
    fr_tensor *stand_in;         /* the copy that the kernel uses in its place, or NULL */
    const struct operand *clash; /* a written one that it shares memory with, or NULL */
} operand;

typedef struct frame {
    context context;
    const fr_op *op;
    fr_value *in; /* a copy of the arguments, since an out may be resized */
    fr_value *out;
    fr_tensors places; /* where the caller would have the results */
    char *args;        /* the kernel's struct */
    operand *operands;
    int64_t operand_count, last_viewed;
    struct owner *index; /* of the context's tensors by handle, if it has many */
    size_t index_size;
} frame;

static inline fr_context *ctx_of(frame *f) { return &f->context.base; }
static inline bool is_written(const operand *o) { return o->param->flags & FR_PARAM_WRITTEN; }
static inline bool is_generated_out(const operand *o) { return o->param->flags & FR_PARAM_DESCRIBED; }
static inline const char *without_optional(const char *type) { return type + (*type == FR_TYPE_OPTIONAL); }

static inline bool is_tensor_list(const char *type) {
    return type[0] == FR_TYPE_LIST && *without_optional(type + 1) == FR_TYPE_TENSOR;
}

/* Of a field of the kernel's struct, for a type that is not optional. */
size_t field_size(const char *type);

/* The tensors in a value: none, one or a list. */
fr_tensors tensors_in(const fr_value *value, const char *type);

/* call.c */
void open_frame(frame *f, fr_context *caller, const fr_op *op);
fr_status close_frame(frame *f, fr_context *caller, fr_status status, fr_value *out);
fr_status run_step(frame *f, fr_step step);
fr_status run_authors(frame *f, fr_kernel run, const void *data);
fr_status run_plan(frame *f);

/* arguments.c: fills the kernel's struct and lists the operands. */
fr_status load_arguments(frame *f, const fr_value *in, int count, bool with_data);

/* device.c: sets the call's device and refuses a mix. */
fr_status choose_device(frame *f);
bool same_device(fr_device a, fr_device b);
/* That device, unless a `device` argument names one that a tensor's device outranks. */
fr_device kernel_device(const frame *f);

/* clashes.c: sets each operand's `clash`, or else those of two written ones. */
fr_status find_clashes(frame *f);

/* staging.c: gives the kernel the layouts that it asked for, free of overlap. */
fr_status request_view(fr_context *ctx, const fr_tensor *argument, const fr_view *view);
fr_status stage_arguments(frame *f);
fr_status stage_views(frame *f);
/* Needs no data, and leaves *shown false if an operand would have to be copied or refused. */
fr_status stage_in_place(frame *f, bool *shown);
fr_status announce_writes(frame *f);
fr_status copy_back(frame *f);

/* results.c */
fr_status check_outs(frame *f);
fr_status allocate_results(frame *f);
fr_status collect_results(frame *f, bool with_data);
fr_status hand_over_results(frame *f, context *caller, fr_value *out);
fr_status hand_over_names(frame *f, context *caller, fr_value *names);
fr_status resize_argument(fr_context *ctx, const fr_tensor *out, fr_ints sizes);
fr_value *result_slot(fr_context *ctx, int index);

/* hooks.c */
extern struct hook_list *_Atomic active_hooks;

#endif
