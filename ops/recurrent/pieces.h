/* A piece is some tokens of a sequence, with the state that it starts from and the one that it leaves. */
#ifndef FERRULE_RECURRENT_PIECES_H
#define FERRULE_RECURRENT_PIECES_H

#include <ferrule/kernel.h>

/* In place of a state's number. A piece that goes on from the one before it has the source KEPT. */
enum { NO_STATE = -1, KEPT = -2 };

typedef struct piece {
    int64_t batch, begin, end, source, target;
} piece;

/* A worker takes a strip through one chain, in order. So in a pool, a later piece sees an earlier's writes.
 */
typedef struct chains {
    const piece *pieces; /* NULL if there was no memory */
    int64_t count, length, tokens;
} chains;

#define EACH_PIECE(p, of, chain)                                                                             \
    for (const piece *(p) = (of).pieces + (chain) * (of).length;                                             \
         (p) < (of).pieces + ((chain) + 1) * (of).length; (p)++)

static inline chains whole_sequences(fr_context *ctx, int64_t batch, int64_t tokens, const fr_tensor *state) {
    piece *pieces = fr_scratch(ctx, batch + 1, sizeof *pieces);
    for (int64_t i = 0; pieces && i < batch; i++)
        pieces[i] = (piece){i, 0, tokens, fr_present(state) ? i : NO_STATE, i};
    return (chains){pieces, batch, 1, tokens};
}

static inline chains packed_sequences(fr_context *ctx, const fr_tensor *sequences, const fr_tensor *sources,
                                      const fr_tensor *targets) {
    const int64_t tokens = sequences->sizes[0];
    piece *pieces = fr_scratch(ctx, tokens + 1, sizeof *pieces);
    int64_t count = 0;
    for (int64_t t = 0; pieces && t < tokens; t++) {
        const int64_t sequence = fr_index_at(sequences, t);
        const bool goes_on = t > 0 && fr_index_at(sequences, t - 1) == sequence;
        if (!goes_on || pieces[count - 1].target != NO_STATE)
            pieces[count++] = (piece){.begin = t, .source = goes_on ? KEPT : fr_index_at(sources, sequence)};
        pieces[count - 1].end = t + 1, pieces[count - 1].target = fr_index_at(targets, t);
    }
    return (chains){pieces, count > 0, count, tokens};
}

/* For the arguments of a packed operator. */
#define PACKED_SEQUENCES(ctx, a) packed_sequences(ctx, &(a)->sequences, &(a)->sources, &(a)->targets)
#define IN_POOL(a) .T = (a)->T, .y = (a)->y, .state = (a)->states, .final_state = (a)->states

#endif
