/* Error feedback: each group of a weight is moved before it is rounded, to cancel what the earlier groups'
 * errors did to the products with some typical inputs. Nothing is fused, so every tier gives the same bytes.
 */
#ifndef FERRULE_LINEAR_FEEDBACK_H
#define FERRULE_LINEAR_FEEDBACK_H

#include "layout.h"

#include <ferrule/kernel.h>
#include <ferrule/vec.h>

#define find_gains FR_TIERED(find_gains)
#define steer_group FR_TIERED(steer_group)
#define note_group FR_TIERED(note_group)

enum { MOST_TYPICAL_ROWS = 512 };

/* Of FR_LANES outputs, at one group. With no rows it does nothing. */
typedef struct feedback {
    int64_t rows;
    const float *inputs, *gains; /* [row][GROUP], and then the next group's */
    fr_vf *misses;               /* of each row's products so far */
} feedback;

/* For `groups` of inputs, as `feedback` holds them. */
fr_status find_gains(fr_context *ctx, const float *inputs, int64_t rows, int64_t groups, float *gains);

void steer_group(const feedback *f, const fr_vf values[GROUP], fr_vf steered[GROUP]);

/* Takes what the values became, and goes on to the next group. */
void note_group(feedback *f, const fr_vf values[GROUP], const fr_vf rounded[GROUP]);

#endif
