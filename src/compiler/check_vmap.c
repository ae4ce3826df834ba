/* `vmap: one_call` gives some arguments one more leading dimension. This finds which. */
#include "model.h"

static const char *leading_run(const param *p) {
    const form *f = p->pattern ? p->pattern->forms.items : NULL;
    const bool leads = f && f->dims.count && f->dims.items->is_run && !form_axis(f) && !p->pattern->each &&
                       !p->pattern->target;
    return leads && f->dims.items->size.expr ? f->dims.items->size.text : NULL;
}

/* The run of dimensions that every output starts with, or NULL. */
static const char *common_run(const op *o) {
    const char *run = NULL;
    const params lists[] = {o->arguments, o->results};
    for (int i = 0; i < COUNT(lists); i++)
        EACH (param, p, lists[i]) {
            if (i == 0 ? !p->written : p->argument >= 0 && !p->is_view) continue;
            if (!run) run = leading_run(p);
            if (!leading_run(p) || !same(leading_run(p), run)) return NULL;
        }
    return run;
}

void check_vmap(compiler *c, op *o) {
    if (!o->vmap_in_one_call) return;
    const span where = at(lookup(o->entry, "vmap"));
    const char *run = common_run(o);
    EACH (param, p, o->arguments)
        if (run && leading_run(p) && same(leading_run(p), run)) {
            PUSH(c->memory, o->batchable, p->name);
            o->run = p->pattern->forms.items->dims.items->size;
        }
    if (o->batchable.count == 0)
        error(c, where,
              "`one_call` needs the patterns of every output and of an argument to start with the same run "
              "of dimensions, such as `...`");
    else if (has_prepare(o) || contains(o->tags, "nondeterministic_seeded"))
        error(c, where, "`one_call` is not for an operator that has `prepare` or draws random numbers");
}
