/* What a step costs for its number of rows, learned from the steps that run anyway. */
#ifndef FERRULE_ENGINE_COSTS_H
#define FERRULE_ENGINE_COSTS_H

#include <stdint.h>

enum { OCTAVES = 8 };

typedef struct costs {
    double slopes[OCTAVES];  /* of the logarithm of the cost, over that of the rows */
    double draft_share;      /* a draft model's step, over the model's */
    double unit;             /* the seconds that one row took lately, or 0 */
    int64_t rows, sequences; /* of the latest step */
} costs;

costs usual_costs(void);

/* Over that of one row. */
double cost_of(const costs *c, int64_t rows);

/* Of a step that only decodes. */
void learn_step(costs *c, int64_t rows, int64_t sequences, double seconds);
void learn_draft_step(costs *c, int64_t rows, double seconds);

#endif
