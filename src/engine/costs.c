/* The time of a step drifts with the context and the machine's load. Two steps in a row differ by little but
 * their rows, so only such differences teach anything. */
#include "costs.h"

#include <math.h>

static const double RATE = 0.1, LARGEST_ERROR = 1; /* a larger one is a hiccup, such as a trace */

costs usual_costs(void) { return (costs){{0.15, 0.3, 0.55, 0.8, 0.9, 1, 1, 1}, 0.15, 0, 0, 0}; }

static double clamp(double x, double least, double most) { return fmin(fmax(x, least), most); }

static double share_of_octave(double log_rows, int octave) {
    return clamp(log_rows - octave, 0, octave + 1 < OCTAVES ? 1 : INFINITY);
}

double cost_of(const costs *c, int64_t rows) {
    const double log_rows = log2((double)rows);
    double log_cost = 0;
    for (int i = 0; i < OCTAVES; i++) log_cost += c->slopes[i] * share_of_octave(log_rows, i);
    return exp2(log_cost);
}

/* By normalised least mean squares. */
static void correct(costs *c, int64_t rows, double error) {
    double change[OCTAVES], norm = 0.25;
    for (int i = 0; i < OCTAVES; i++) {
        change[i] = share_of_octave(log2((double)rows), i) - share_of_octave(log2((double)c->rows), i);
        norm += change[i] * change[i];
    }
    for (int i = 0; i < OCTAVES; i++)
        c->slopes[i] = clamp(c->slopes[i] + RATE * error * change[i] / norm, 0.02, 1);
}

void learn_step(costs *c, int64_t rows, int64_t sequences, double seconds) {
    if (c->unit > 0 && sequences == c->sequences && rows != c->rows) {
        const double error = log2(seconds / cost_of(c, rows) / c->unit);
        if (fabs(error) < LARGEST_ERROR) correct(c, rows, error);
    }
    c->unit = seconds / cost_of(c, rows), c->rows = rows, c->sequences = sequences;
}

void learn_draft_step(costs *c, int64_t rows, double seconds) {
    if (c->unit > 0)
        c->draft_share +=
            RATE * (fmin(seconds / cost_of(c, rows) / c->unit, 2 * c->draft_share) - c->draft_share);
}
