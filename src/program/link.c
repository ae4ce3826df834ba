/* Turns an image's rows into programs. It trusts no number, so that a run need check only sizes and data. */
#include "../runtime/text.h"
#include "image.h"

#include <string.h>

_Static_assert(sizeof(row_terms) == sizeof(fr_term) && sizeof(row_views) == sizeof(fr_program_view),
               "these are used in place");

typedef struct linker {
    fr_context *ctx;
    fr_image *image;
    const fr_op **ops;
    int64_t used[TABLES];           /* rows, by the programs so far */
    const fr_program_view **latest; /* for each state, its latest buffer's view; and then its new value's */

    /* Of the program at hand. */
    program *p;
    const row_values *next, *end;
    fr_lifetime *uses; /* for each buffer, its first and last step from 1 */
} linker;

static bool has_types(const fr_op *op, const char *types) {
    char buffer[8 * 2 * FR_MAX_PARAMS];
    text own = text_in(buffer, sizeof buffer);
    for (int i = 0; i < op->argument_count; i++)
        text_add(&own, "%s%s ", op->arguments[i].type, op->arguments[i].flags & FR_PARAM_WRITTEN ? "!" : "");
    text_add(&own, "->");
    for (int i = 0; i < op->result_count; i++) text_add(&own, " %s", op->results[i].type);
    return strcmp(buffer, types) == 0;
}

static fr_status find_operator(linker *l, int64_t index, const fr_library *const *libraries) {
    const char *name = text_at(l->image, l->image->operators[index].name);
    const fr_op *op = NULL;
    for (; libraries && *libraries && !op; libraries++) op = fr_library_find(*libraries, name);
    if (!op) return fr_fail(l->ctx, "a library is missing: none that was given has the operator %s", name);
    if (!has_types(op, text_at(l->image, l->image->operators[index].types)))
        return fr_fail(l->ctx, "the image was made for another %s than this library's, which is %s", name,
                       op->schema);
    for (const fr_param *result = op->results; result - op->results < op->result_count; result++)
        NEED(l->ctx,
             *result->type == FR_TYPE_TENSOR && result->flags & FR_PARAM_DESCRIBED && result->argument < 0,
             "an operator cannot be a step");
    l->ops[index] = op;
    return FR_OK;
}

static bool is_term(const linker *l, int64_t term) { return is_below(term, l->p->steps.term_count); }

static bool is_constant(const fr_program *p, int64_t place) {
    return p->terms[p->lists[place]].kind == FR_TERM_NUMBER;
}

static fr_status check_sizes(const linker *l) {
    const program *whole = l->p;
    const fr_program *p = &whole->steps;
    for (int64_t i = 0; i < p->term_count; i++) {
        const fr_term t = p->terms[i];
        NEED(l->ctx,
             t.kind == FR_TERM_NUMBER || (t.kind == FR_TERM_GIVEN && is_below(t.a, p->number_count)) ||
                 (t.kind >= FR_TERM_ADD && t.kind <= FR_TERM_MAX && is_below(t.a, i) && is_below(t.b, i)),
             "a term has no value");
    }
    for (int64_t i = 0; i < p->list_size; i++) NEED(l->ctx, is_term(l, p->lists[i]), "a list lacks a term");
    for (const row_conditions *c = whole->conditions; c < whole->conditions + whole->row->conditions; c++)
        NEED(l->ctx, is_term(l, c->term) && is_below(c->relation, RELATIONS) && is_text(l->image, c->text),
             "a condition makes no sense");
    NEED(l->ctx, is_term(l, whole->row->appended), "a program does not say how many rows it appends");
    return FR_OK;
}

static fr_status check_views(const linker *l) {
    const row_programs *row = l->p->row;
    const fr_program *p = &l->p->steps;
    NEED(l->ctx, row->buffers <= row->views, "a buffer has no view");
    for (int64_t i = 0; i < row->views; i++) {
        const fr_program_view *v = &p->views[i];
        NEED(l->ctx, i < row->buffers ? v->buffer == i : is_below(v->buffer, row->buffers),
             "a view has no buffer");
        NEED(l->ctx,
             v->dtype > FR_NO_DTYPE && v->dtype < FR_DTYPE_END && v->dtype == p->views[v->buffer].dtype,
             "a view has the wrong dtype");
        NEED(l->ctx, is_below(v->rank, FR_MAX_RANK + 1) && is_below(v->geometry, p->list_size - 2 * v->rank),
             "a view has no sizes");
    }
    return FR_OK;
}

static bool is_own(const linker *l, const fr_program_view *v) { return v && v >= l->p->steps.views; }

static fr_status check_source(linker *l, const row_buffers *b, const fr_program_view *v) {
    const fr_image *image = l->image;
    if (b->role == ROLE_argument || b->role == ROLE_result || b->role == ROLE_intermediate) {
        NEED(l->ctx, is_text(image, b->source), "a buffer has no name");
    } else if (b->role == ROLE_weight) {
        NEED(l->ctx, is_below(b->source, image->counts[TABLE_weights]), "a buffer has no weight");
        for (int64_t i = 1; i <= 2 * v->rank; i++)
            NEED(l->ctx, is_constant(&l->p->steps, v->geometry + i), "a weight's size varies");
    } else {
        NEED(l->ctx, is_below(b->source, image->counts[TABLE_states]), "a buffer has no state");
        const int64_t axis = image->states[b->source].axis;
        const fr_program_view **both = &l->latest[2 * b->source], **own = both + (b->role == ROLE_new_value);
        NEED(l->ctx, (axis >= 0) == (b->role == ROLE_rows) && axis < v->rank && !is_own(l, *own),
             "a buffer does not fit its state");
        NEED(l->ctx,
             !is_own(l, *both) ||
                 ((*both)->dtype == v->dtype && (*both)->rank == v->rank && (*both)->geometry == v->geometry),
             "a state's two values differ in size");
        *own = v;
    }
    return FR_OK;
}

static fr_status check_buffers(linker *l) {
    program *p = l->p;
    for (int64_t i = 0; i < p->row->buffers; i++) {
        const int64_t role = p->buffers[i].role;
        NEED(l->ctx, role >= (i ? p->buffers[i - 1].role : 0) && role < ROLES,
             "the buffers are out of order");
        FR_TRY(check_source(l, &p->buffers[i], &p->steps.views[i]));
        p->argument_count += role == ROLE_argument;
        p->first_weight += role < ROLE_weight;
        p->steps.input_count += role < ROLE_result;
        p->steps.result_count += role == ROLE_result;
        p->steps.intermediate_count += role == ROLE_intermediate;
    }
    return FR_OK;
}

static fr_status use_view(linker *l, int64_t view, int64_t step, bool writes) {
    NEED(l->ctx, is_below(view, l->p->row->views), "a step lacks a view");
    const int64_t buffer = l->p->steps.views[view].buffer, role = l->p->buffers[buffer].role;
    NEED(l->ctx, !writes || (role != ROLE_argument && role != ROLE_old_value && role != ROLE_weight),
         "a step writes an argument or a weight");
    fr_lifetime *use = &l->uses[buffer];
    *use = (fr_lifetime){use->first ? use->first : step + 1, step + 1};
    return FR_OK;
}

static fr_status next_word(linker *l, int64_t *word) {
    NEED(l->ctx, l->next < l->end, "a step lacks an argument");
    *word = l->next++->word;
    return FR_OK;
}

static fr_status read_value(linker *l, const char *type, fr_value *value);

/* A list of numbers or of views holds the leading bytes of each value. */
static fr_status read_list(linker *l, const char *type, int64_t count, fr_value *value) {
    NEED(l->ctx, is_below(count, l->end - l->next + 1), "a list is too long");
    const bool of_views = *without_optional(type) == FR_TYPE_TENSOR;
    NEED(l->ctx, *without_optional(type) != FR_TYPE_LIST && *without_optional(type) != FR_TYPE_INT,
         "a step cannot take such a list");
    const size_t size = of_views || *type == FR_TYPE_FLOAT ? 8 : *type == FR_TYPE_BOOL ? 1 : sizeof *value;
    char *items = image_memory(l->ctx, l->image, count, size);
    for (int64_t i = 0; items && i < count; i++) {
        fr_value item = {.tensor = {0}};
        FR_TRY(read_value(l, type, &item));
        if (of_views && item.absent) item.integer = -1;
        memcpy(items + (size_t)i * size, &item, size);
    }
    value->values = (fr_values){(void *)items, count};
    return items ? FR_OK : FR_ERROR;
}

/* An optional starts with whether it is present, and a list with its length. But a list of integers is its
 * place among the lists, as in fr_program_step. */
static fr_status read_value(linker *l, const char *type, fr_value *value) {
    const fr_program *p = &l->p->steps;
    int64_t word = 0;
    FR_TRY(next_word(l, &word));
    switch (*type) {
    case FR_TYPE_OPTIONAL: value->absent = !word; return word ? read_value(l, type + 1, value) : FR_OK;
    case FR_TYPE_TENSOR: NEED(l->ctx, word >= 0, "a step lacks a view"); break;
    case FR_TYPE_INT: NEED(l->ctx, is_term(l, word), "a step lacks a term"); break;
    case FR_TYPE_FLOAT: break;
    case FR_TYPE_BOOL: value->boolean = word != 0; return FR_OK;
    case FR_TYPE_DTYPE:
        NEED(l->ctx, word > FR_NO_DTYPE && word < FR_DTYPE_END, "a step lacks a dtype");
        value->dtype = (fr_dtype)word;
        return FR_OK;
    case FR_TYPE_STRING:
        NEED(l->ctx, is_text(l->image, word), "a step lacks a text");
        value->string = text_at(l->image, word);
        return FR_OK;
    case FR_TYPE_LIST:
        if (type[1] != FR_TYPE_INT) return read_list(l, type + 1, word, value);
        NEED(l->ctx,
             is_below(word, p->list_size) && is_constant(p, word) &&
                 is_below(p->terms[p->lists[word]].a, p->list_size - word),
             "a step lacks a list");
        value->ints.size = word;
        return FR_OK;
    default: NEED(l->ctx, false, "a step cannot take such an argument");
    }
    value->integer = word;
    return FR_OK;
}

static fr_status read_step(linker *l, int64_t index, int64_t number, fr_program_step *step) {
    NEED(l->ctx, is_below(number, l->image->counts[TABLE_operators]), "a step has no operator");
    const fr_op *op = l->ops[number];
    NEED(l->ctx, op->argument_count + op->result_count <= l->end - l->next, "a step lacks an argument");
    fr_value *arguments = image_memory(l->ctx, l->image, op->argument_count, sizeof *arguments);
    if (!arguments) return FR_ERROR;
    for (int i = 0; i < op->argument_count; i++) {
        FR_TRY(read_value(l, op->arguments[i].type, &arguments[i]));
        const fr_ints views = views_in(&arguments[i], without_optional(op->arguments[i].type));
        for (int64_t j = 0; j < views.size; j++)
            if (views.data[j] >= 0)
                FR_TRY(use_view(l, views.data[j], index, op->arguments[i].flags & FR_PARAM_WRITTEN));
    }
    *step = (fr_program_step){op, arguments, (const int64_t *)l->next};
    for (int i = 0; i < op->result_count; i++) {
        int64_t view = 0;
        FR_TRY(next_word(l, &view));
        if (view == -1) continue;
        /* A kernel takes for granted that its result is new memory. */
        NEED(l->ctx,
             is_below(view, l->p->row->views) && l->uses[l->p->steps.views[view].buffer].last <= index,
             "a step's result shares its buffer with an argument");
        FR_TRY(use_view(l, view, index, true));
    }
    return FR_OK;
}

static fr_status read_checks(linker *l, int64_t step, int64_t *next) {
    const program *p = l->p;
    for (; *next < p->row->checks && p->checks[*next].step == step; ++*next) {
        const row_checks *check = &p->checks[*next];
        NEED(l->ctx, is_below(check->view, p->row->views), "a check lacks a view");
        const fr_program_view *v = &p->steps.views[check->view];
        NEED(l->ctx,
             v->rank == 0 && (v->dtype == FR_BOOL || v->dtype == FR_INT64) && is_term(l, check->term) &&
                 is_text(l->image, check->text) &&
                 (v->buffer < p->steps.input_count || l->uses[v->buffer].first),
             "a check makes no sense");
        if (step > 0) FR_TRY(use_view(l, check->view, step - 1, false));
    }
    return FR_OK;
}

static fr_status read_steps(linker *l, const row_steps *rows) {
    fr_program *p = &l->p->steps;
    fr_program_step *steps = image_memory(l->ctx, l->image, p->step_count, sizeof *steps);
    l->uses = image_memory(l->ctx, l->image, l->p->row->buffers, sizeof *l->uses);
    if (!steps || !l->uses) return FR_ERROR;
    int64_t checks = 0;
    for (int64_t i = 0; i <= p->step_count; i++) {
        FR_TRY(read_checks(l, i, &checks));
        if (i < p->step_count) FR_TRY(read_step(l, i, rows[i].op, &steps[i]));
    }
    NEED(l->ctx, l->next == l->end && checks == l->p->row->checks, "a value or a check belongs to no step");
    p->steps = steps;
    p->lifetimes = l->uses + p->input_count + p->result_count;
    for (int64_t i = p->input_count; i < l->p->row->buffers; i++)
        NEED(l->ctx,
             l->uses[i].first > 0 &&
                 (i <= p->input_count + p->result_count || l->uses[i].first >= l->uses[i - 1].first),
             "a buffer is unused, or out of order");
    return FR_OK;
}

static fr_status link_program(linker *l, const row_programs *row) {
    const fr_image *m = l->image;
#define OWN_ROWS(table)                                                                                      \
    NEED(l->ctx, is_below(row->table, m->counts[TABLE_##table] - l->used[TABLE_##table] + 1),                \
         "a program has too many " #table);                                                                  \
    const row_##table *table = m->table + l->used[TABLE_##table]; /* NOLINT(bugprone-macro-parentheses) */   \
    l->used[TABLE_##table] += row->table
    OWN_ROWS(terms);
    OWN_ROWS(lists);
    OWN_ROWS(views);
    OWN_ROWS(buffers);
    OWN_ROWS(steps);
    OWN_ROWS(values);
    OWN_ROWS(conditions);
    OWN_ROWS(checks);
    NEED(l->ctx, is_text(m, row->function) && is_text(m, row->form) && row->numbers >= 0,
         "a program has no name");
    if (fr_max(fr_max(row->steps, row->buffers), row->terms) > MOST_STEPS || row->numbers > MOST_NUMBERS)
        return fr_fail(l->ctx, "a program may have %d steps, and as many buffers, terms and numbers",
                       MOST_STEPS);
    *l->p = (program){{.term_count = row->terms,
                       .list_size = row->lists,
                       .step_count = row->steps,
                       .number_count = row->numbers,
                       .terms = (const fr_term *)terms,
                       .lists = (const int64_t *)lists,
                       .views = (const fr_program_view *)views},
                      row,
                      buffers,
                      conditions,
                      checks,
                      text_at(m, 0),
                      0,
                      0};
    l->next = values, l->end = values + row->values;
    FR_TRY(check_sizes(l));
    FR_TRY(check_views(l));
    FR_TRY(check_buffers(l));
    return read_steps(l, steps);
}

fr_status link_image(fr_context *ctx, fr_image *image, const fr_library *const *libraries) {
    const int64_t *counts = image->counts;
    linker l = {.ctx = ctx,
                .image = image,
                .ops = image_memory(ctx, image, counts[TABLE_operators], sizeof(const fr_op *)),
                .latest =
                    image_memory(ctx, image, 2 * counts[TABLE_states], sizeof(const fr_program_view *))};
    image->linked = image_memory(ctx, image, counts[TABLE_programs], sizeof *image->linked);
    if (!l.ops || !l.latest || !image->linked) return FR_ERROR;
    for (int64_t i = 0; i < counts[TABLE_operators]; i++) FR_TRY(find_operator(&l, i, libraries));
    for (int64_t i = 0; i < counts[TABLE_programs]; i++) {
        l.p = &image->linked[i];
        FR_TRY(link_program(&l, &image->programs[i]));
    }
    for (int table = TABLE_terms; table < TABLES; table++)
        NEED(ctx, l.used[table] == counts[table], "a row belongs to no program");
    return FR_OK;
}
