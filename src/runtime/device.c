/* Which device a call is on, and the way from there to the host. */
#include "frame.h"
#include "text.h"

bool same_device(fr_device a, fr_device b) {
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

/* PyTorch's dispatcher goes by the device that comes latest here. */
static int priority(fr_device device) {
    switch (device.type) {
    case FR_DEVICE_CPU: return 0;
    case FR_DEVICE_CUDA: return 1;
    case FR_DEVICE_PRIVATE_USE1: return 3;
    case FR_DEVICE_META: return 4;
    default: return 2;
    }
}

fr_device kernel_device(const frame *f) {
    fr_device device = f->context.base.device;
    for (int64_t i = 0; (f->op->flags & FR_OP_MIXED_DEVICES) && i < f->operand_count; i++)
        if (priority(f->operands[i].given->device) > priority(device)) device = f->operands[i].given->device;
    return device;
}

/* The `device` argument decides, else `self`, else an out, else the first tensor. Of mixed tensors, only
 * those on the kind of device that chose the kernel count. */
fr_status choose_device(frame *f) {
    fr_context *ctx = ctx_of(f);
    const operand *leader = first_with(f, FR_PARAM_GUARD);
    if (!leader) leader = first_with(f, FR_PARAM_OUT);
    if (!leader && f->operand_count) leader = &f->operands[0];
    int argument = device_argument(f);
    if (argument >= 0) ctx->device = f->in[argument].device;
    if (leader && (argument < 0 || (ctx->device.index < 0 && ctx->device.type == leader->given->device.type)))
        ctx->device = leader->given->device;
    if (f->op->flags & FR_OP_MIXED_DEVICES) {
        if (argument < 0) ctx->device = kernel_device(f);
        return FR_OK;
    }
    if (!leader) return FR_OK;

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

fr_status copy_to_host(context *self, const char *name, const char *reader, fr_layout layout, fr_tensor *t) {
    if (t->device.type == FR_DEVICE_CPU) return FR_OK;
    if (HOST_HAS(self->host, capturing) && self->host->capturing(&self->base))
        return fr_fail(&self->base,
                       "cannot be captured in a CUDA graph, since %s is copied to the host for %s", name,
                       reader);
    const fr_tensor source = *t;
    FR_TRY(allocate_dense(self, t, source.dtype, fr_shape(&source), layout, (fr_device){FR_DEVICE_CPU, -1}));
    return copy_tensor(&self->base, t, &source);
}
