#include "state.h"

#include "../runtime/geometry.h"
#include "../runtime/text.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 64 };

/* calloc touches no page of a large block. The byte before the zeros says where that block begins. */
static void *zeros_like(fr_context *ctx, const fr_tensor *t) {
    const int64_t bytes = span_bytes(t);
    uint8_t *start = bytes >= 0 ? calloc((size_t)bytes + ALIGNMENT, 1) : NULL;
    if (start) {
        uint8_t *zeros = start + ALIGNMENT - (uintptr_t)start % ALIGNMENT;
        zeros[-1] = (uint8_t)(zeros - start);
        return zeros;
    }
    char wanted[256];
    fr_fail(ctx, "out of memory for a state of %s", show_tensor(wanted, sizeof wanted, t));
    return NULL;
}

static void free_zeros(uint8_t *zeros) {
    if (zeros) free(zeros - zeros[-1]);
}

static bool is_alike(const fr_tensor *held, const fr_tensor *wanted, int but_for) {
    bool alike = held->dtype == wanted->dtype && held->rank == wanted->rank;
    for (int d = 0; alike && d < held->rank; d++) alike = d == but_for || held->sizes[d] == wanted->sizes[d];
    return alike;
}

static bool fits(const state *s, const fr_tensor *wanted) {
    return is_alike(&s->held, wanted, -1) && same_strides(&s->held, wanted);
}

static fr_status refuse(fr_context *ctx, const state *s, const fr_tensor *wanted) {
    char held[256], other[256];
    return fr_fail(
        ctx,
        "the session holds a state of %s, and this call needs %s; keep the number of sequences, or "
        "roll back to 0",
        show_tensor(held, sizeof held, &s->held), show_tensor(other, sizeof other, wanted));
}

static void hold(state *s, const fr_tensor *wanted, void *data) {
    release_state(s);
    s->held = *wanted;
    s->held.data = data;
    s->held.sizes = memcpy(s->geometry, wanted->sizes, (size_t)wanted->rank * sizeof *s->geometry);
    s->held.strides =
        memcpy(s->geometry + FR_MAX_RANK, wanted->strides, (size_t)wanted->rank * sizeof *s->geometry);
}

fr_status read_rows(fr_context *ctx, state *s, int axis, int64_t length, fr_tensor *wanted) {
    if (!fits(s, wanted)) {
        const bool has_rows = length > 0 && fr_present(&s->held);
        if (has_rows && !is_alike(&s->held, wanted, axis)) return refuse(ctx, s, wanted);
        fr_tensor to = *wanted, from = s->held;
        if (!(to.data = zeros_like(ctx, wanted))) return FR_ERROR;
        if (has_rows) {
            int64_t sizes[FR_MAX_RANK];
            to.sizes = from.sizes = memcpy(sizes, from.sizes, (size_t)from.rank * sizeof *sizes);
            sizes[axis] = fr_min(length, fr_min(sizes[axis], wanted->sizes[axis]));
            (void)copy_tensor(ctx, &to, &from); /* of one dtype on the CPU, so it cannot fail */
        }
        hold(s, wanted, to.data);
    }
    wanted->data = s->held.data;
    return FR_OK;
}

fr_status read_replaced(fr_context *ctx, state *s, bool is_new, fr_tensor *wanted) {
    if (!fits(s, wanted)) {
        if (s->is_set) return refuse(ctx, s, wanted);
        void *data = zeros_like(ctx, wanted);
        if (!data) return FR_ERROR;
        hold(s, wanted, data);
    }
    if (is_new) {
        s->can_undo = false;
        if (!s->spare && !(s->spare = zeros_like(ctx, wanted))) return FR_ERROR;
    }
    wanted->data = is_new ? s->spare : s->held.data;
    return FR_OK;
}

static void swap(state *s) {
    void *spare = s->spare;
    s->spare = s->held.data;
    s->held.data = spare;
}

void commit_value(state *s, int64_t before, int64_t after) {
    swap(s);
    s->is_set = s->can_undo = true;
    s->spare_from = s->since, s->spare_until = before, s->since = after;
}

bool can_roll_back(const state *s, int64_t length) {
    return length == 0 || length >= s->since ||
           (s->can_undo && length >= s->spare_from && length <= s->spare_until);
}

void roll_back_value(state *s, int64_t length) {
    if (length == 0) release_state(s);
    if (length >= s->since) {
        /* The spare one's lengths may now be reached by other calls. */
        s->spare_until = fr_min(s->spare_until, length);
        return;
    }
    swap(s);
    s->since = s->spare_from;
    s->can_undo = false;
}

void release_state(state *s) {
    free_zeros(s->held.data), free_zeros(s->spare);
    *s = (state){.spare = NULL};
}
