#include "frame.h"
#include "text.h"

static bool same_device(fr_device a, fr_device b) {
    return a.type == b.type && (a.type == FR_DEVICE_CPU || a.index == b.index || a.index < 0 || b.index < 0);
}

static const operand *first_with(const frame *f, uint32_t flag) {
    for (int64_t i = 0; i < f->operand_count; i++)
        if (f->operands[i].param->flags & flag) return &f->operands[i];
    return NULL;
}

static int device_argument(const frame *f) {
    for (int i = 0; i < f->op->argument_count; i++) {
        const fr_param *param = &f->op->arguments[i];
        if ((param->flags & FR_PARAM_GUARD) && *without_optional(param->type) == FR_TYPE_DEVICE &&
            !f->in[i].absent)
            return i;
    }
    return -1;
}

/* The `device` argument decides, else `self`, else an out, else the first tensor. */
fr_status choose_device(frame *f) {
    fr_context *ctx = ctx_of(f);
    const operand *leader = first_with(f, FR_PARAM_GUARD);
    if (!leader) leader = first_with(f, FR_PARAM_OUT);
    if (!leader && f->operand_count) leader = &f->operands[0];
    int argument = device_argument(f);
    if (argument >= 0) ctx->device = f->in[argument].device;
    if (leader && (argument < 0 || (ctx->device.index < 0 && ctx->device.type == leader->given->device.type)))
        ctx->device = leader->given->device;
    if (!leader || (f->op->flags & FR_OP_MIXED_DEVICES)) return FR_OK;

    for (int64_t i = 0; i < f->operand_count; i++) {
        const operand *o = &f->operands[i];
        if (same_device(o->given->device, ctx->device)) continue;
        char name[128], other[128], wanted[32], got[32];
        return fr_fail(ctx, "%s must be on %s, the device of %s, but is on %s",
                       show_name(name, sizeof name, o->param->name, o->element),
                       show_device(wanted, sizeof wanted, ctx->device),
                       argument >= 0 ? f->op->arguments[argument].name
                                     : show_name(other, sizeof other, leader->param->name, leader->element),
                       show_device(got, sizeof got, o->given->device));
    }
    return FR_OK;
}

/* As in PyTorch's dispatcher, any other device outranks the CPU. */
fr_backend choose_backend(const frame *f) {
    fr_device_type type = f->context.base.device.type;
    for (int64_t i = 0; type == FR_DEVICE_CPU && i < f->operand_count; i++)
        type = f->operands[i].given->device.type;
    switch (type) {
    case FR_DEVICE_CPU: return FR_BACKEND_CPU;
    case FR_DEVICE_CUDA: return FR_BACKEND_CUDA;
    case FR_DEVICE_PRIVATE_USE1: return FR_BACKEND_PRIVATE_USE1;
    default: return FR_BACKEND_COMPOSITE;
    }
}
