/* The dimensions of a loop over two tensors at once. */
#ifndef FERRULE_OPS_AXES_H
#define FERRULE_OPS_AXES_H

#include <ferrule/kernel.h>

typedef struct axis {
    int64_t size, to, from; /* `to` and `from` are strides */
} axis;

/* Outermost first. */
typedef struct axes {
    axis at[FR_MAX_RANK];
    int count;
} axes;

/* Adds an innermost axis, merged into the one before if their elements are evenly spaced. */
static inline void append_axis(axes *list, axis inner) {
    if (inner.size == 1) return;
    int last = list->count - 1;
    if (last >= 0 && list->at[last].to == inner.size * inner.to &&
        list->at[last].from == inner.size * inner.from)
        inner.size *= list->at[--list->count].size;
    list->at[list->count++] = inner;
}

/* The same loop in the order of the destination's memory. It sorts `given`. */
static inline axes in_memory_order(axis *given, int count) {
    for (int i = 1; i < count; i++) {
        axis moved = given[i];
        int at = i;
        for (; at > 0 && given[at - 1].to < moved.to; at--) given[at] = given[at - 1];
        given[at] = moved;
    }
    axes list = {.count = 0};
    for (int i = 0; i < count; i++) append_axis(&list, given[i]);
    return list;
}

static inline axis take_axis(axes *list, int index) {
    axis taken = list->at[index];
    list->count--;
    for (int i = index; i < list->count; i++) list->at[i] = list->at[i + 1];
    return taken;
}

static inline axis take_innermost(axes *list) {
    return list->count ? take_axis(list, list->count - 1) : (axis){.size = 1};
}

static inline int64_t positions_in(const axes *list) {
    int64_t count = 1;
    for (int i = 0; i < list->count; i++) count *= list->at[i].size;
    return count;
}

/* A position in the loop, and its offset in each tensor. */
typedef struct cursor {
    int64_t to, from, index[FR_MAX_RANK];
} cursor;

static inline void seek(cursor *place, const axes *list, int64_t position) {
    place->to = place->from = 0;
    for (int i = list->count - 1; i >= 0; i--) {
        place->index[i] = i ? position % list->at[i].size : position;
        if (i) position /= list->at[i].size;
        place->to += place->index[i] * list->at[i].to;
        place->from += place->index[i] * list->at[i].from;
    }
}

/* After the last position comes the first. */
static inline void advance(cursor *place, const axes *list) {
    for (int i = list->count - 1; i >= 0; i--) {
        const axis *along = &list->at[i];
        place->to += along->to;
        place->from += along->from;
        if (++place->index[i] < along->size) return;
        place->index[i] = 0;
        place->to -= along->size * along->to;
        place->from -= along->size * along->from;
    }
}

#endif
