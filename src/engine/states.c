/* A recurrent state cannot be cut back as pages can. So a step keeps one after each position that a sequence
 * may go on from, and the others are freed once its tokens are chosen. */
#include "engine.h"

bool keep_state(pages *pool, history *h, int64_t position) {
    if (!pool->count) return true;
    if (!pool->unused || h->count == sizeof h->kept / sizeof *h->kept) return false;
    int64_t i = h->count++;
    for (; i > 0 && h->kept[i - 1].position > position; i--) h->kept[i] = h->kept[i - 1];
    h->kept[i].position = position, h->kept[i].state = take_page(pool);
    return true;
}

static int64_t latest_within(const history *h, int64_t position) {
    int64_t i = h->count - 1;
    while (i >= 0 && h->kept[i].position > position) i--;
    return i;
}

int64_t roll_back(pages *pool, history *h, int64_t position) {
    if (!pool->count) return position;
    const int64_t latest = latest_within(h, position);
    for (int64_t i = 0; i < h->count; i++)
        if (i != latest && h->kept[i].state < pool->count) release_page(pool, h->kept[i].state);
    if (!(h->count = latest >= 0)) return 0;
    h->kept[0] = h->kept[latest];
    return h->kept[0].position;
}

int64_t state_within(const history *h, int64_t position) {
    const int64_t i = latest_within(h, position);
    return i < 0 ? NO_PAGE : h->kept[i].state;
}

int64_t state_at(const history *h, int64_t position) {
    const int64_t i = latest_within(h, position);
    return i < 0 || h->kept[i].position < position ? NO_PAGE : h->kept[i].state;
}

/* Where it parts from an earlier prompt, as after a system prompt, and its last page, for the next turn. */
int64_t next_snapshot(const fr_engine *e, const sequence *s, int64_t held) {
    if (!s->publishes || !e->states.count) return 0;
    const int64_t last = (s->prompt_length - 1) / e->pages.size * e->pages.size;
    return s->matched > held ? s->matched : last > held ? last : 0;
}

/* Each sequence holds one state, and the pool has two for each, so the first loop finds room. */
void plan_states(fr_engine *e) {
    for (int64_t i = 0; i < e->running_count; i++) {
        sequence *s = e->running[i];
        if (s->rows) keep_state(&e->states, &s->history, s->held + s->rows);
    }
    for (int64_t i = 0; i < e->running_count; i++) {
        sequence *s = e->running[i];
        for (int64_t at = s->held; (at = next_snapshot(e, s, at)) && at < s->held + s->rows;)
            keep_state(&e->states, &s->history, at);
    }
}

void settle_states(fr_engine *e, sequence *s) {
    roll_back(&e->states, &s->history, s->held);
    const int64_t kept = roll_back(&e->draft_states, &s->draft_history, fr_min(s->draft_held, s->held));
    s->draft_held = fr_max(kept, s->first_page * e->pages.size);
}
