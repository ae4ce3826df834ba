#include "vision.h"

#include <math.h>
#include <stdlib.h>

typedef struct candidate {
    float x1, y1, x2, y2, score;
    int64_t index;
} candidate;

/* NaN comes first, as in torch.sort. */
static int better_first(const void *first, const void *second) {
    const candidate *a = first, *b = second;
    if (a->score > b->score || (isnan(a->score) && !isnan(b->score))) return -1;
    if (a->score < b->score || (isnan(b->score) && !isnan(a->score))) return 1;
    return a->index < b->index ? -1 : 1;
}

static float common_length(float a1, float a2, float b1, float b2) {
    const float length = (a2 < b2 ? a2 : b2) - (a1 > b1 ? a1 : b1);
    return length > 0 ? length : 0;
}

static float iou(const candidate *a, const candidate *b) {
    const float common =
        common_length(a->x1, a->x2, b->x1, b->x2) * common_length(a->y1, a->y2, b->y1, b->y2);
    return common / ((a->x2 - a->x1) * (a->y2 - a->y1) + (b->x2 - b->x1) * (b->y2 - b->y1) - common);
}

/* To count the boxes is to choose them, so the kernel has only to copy. */
fr_status choose_boxes(fr_context *ctx, vision_nms_args *a) {
    candidate *all = a->prepared = fr_scratch(ctx, a->N, sizeof *all);
    if (!all) return FR_ERROR;
    const float *box = a->boxes.data, *scores = a->scores.data, threshold = (float)a->iou_threshold;
    for (int64_t i = 0; i < a->N; i++, box += 4)
        all[i] = (candidate){box[0], box[1], box[2], box[3], scores[i], i};
    qsort(all, (size_t)a->N, sizeof *all, better_first);
    for (int64_t i = 0; i < a->N; i++) {
        int64_t better = 0;
        while (better < a->Kept && !(iou(&all[better], &all[i]) > threshold)) better++;
        if (better == a->Kept) all[a->Kept++] = all[i];
    }
    return FR_OK;
}

fr_status nms_cpu(fr_context *ctx, const vision_nms_args *a) {
    (void)ctx;
    const candidate *kept = a->prepared;
    for (int64_t i = 0; i < a->Kept; i++) FR_AT(int64_t, &a->out, i) = kept[i].index;
    return FR_OK;
}
