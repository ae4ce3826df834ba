#include "emit.h"

/* How many dimensions [begin, end) of a form cover, leaving out its free run. */
static const char *covered(arena *memory, const form *f, int begin, int end, const dialect *language) {
    strings terms = {0};
    int fixed = 0;
    for (int i = begin; i < end; i++) {
        const dim *d = &f->dims.items[i];
        if (!d->is_run)
            fixed++;
        else if (i != f->free_run)
            PUSH(memory, terms, language->length(memory, d->size.expr));
    }
    if (fixed || !terms.count) PUSH(memory, terms, format(memory, "%d", fixed));
    return join(memory, terms, " + ");
}

static const char *rank_less(arena *memory, const char *amount, const dialect *language) {
    if (same(amount, "0")) return language->rank;
    return format(memory, strchr(amount, ' ') ? "%s - (%s)" : "%s - %s", language->rank, amount);
}

static const char *axis_name(arena *memory, const form *f, const dialect *language) {
    return format(memory, "%s%s", language->axis_prefix, form_axis(f)->symbol->field);
}

const char *form_rank(arena *memory, const form *f, const dialect *language) {
    return covered(memory, f, 0, f->dims.count, language);
}

const char *dim_start(arena *memory, const form *f, int index, const dialect *language) {
    if (form_axis(f))
        return index == 0 ? "0"
                          : format(memory, index == 1 ? "%s" : "%s + 1", axis_name(memory, f, language));
    if (f->free_run < 0 || index <= f->free_run) return covered(memory, f, 0, index, language);
    return rank_less(memory, covered(memory, f, index, f->dims.count, language), language);
}

const char *run_length(arena *memory, const form *f, int index, const dialect *language) {
    if (form_axis(f))
        return index == 0 ? axis_name(memory, f, language)
                          : rank_less(memory, dim_start(memory, f, 2, language), language);
    return index == f->free_run ? rank_less(memory, form_rank(memory, f, language), language)
                                : language->length(memory, f->dims.items[index].size.expr);
}
