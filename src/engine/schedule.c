/* First come, first served. When the pages run out, the youngest sequence gives up its own and waits. It then
 * computes its tokens again, to the same bits. */
#include "engine.h"

#include <string.h>

enum { MOST_SCORED_ROWS = 64 };

static bool has_engines_pages(const fr_engine *e, const sequence *s) {
    return e->decoder.page_size && !uses_own_pages(s);
}

static bool shares(const fr_engine *e, const sequence *s) {
    return has_engines_pages(e, s) && !e->options.no_sharing;
}

bool reserve_pages(fr_engine *e, sequence *s, int64_t positions) {
    if (!has_engines_pages(e, s)) return true;
    const int64_t needed = fr_ceil_div(positions, e->pages.size);
    if (needed - s->page_count > e->pages.unused) return false;
    if (!grow(&s->table, &s->table_capacity, needed, sizeof *s->table)) return false;
    while (s->page_count < needed) s->table[s->page_count++] = take_page(&e->pages);
    return true;
}

/* The last pages go first, so that a prefix is evicted from its end. */
static void release_pages(fr_engine *e, sequence *s) {
    roll_back(&e->states, &s->history, -1), roll_back(&e->draft_states, &s->draft_history, -1);
    if (!has_engines_pages(e, s)) return;
    while (s->page_count > s->first_page) release_page(&e->pages, s->table[--s->page_count]);
    s->page_count = s->first_page = s->held = s->draft_held = 0;
}

static void stop_running(fr_engine *e, int64_t index) {
    sequence *s = e->running[index];
    if (s->finish == FR_STOPPED || s->finish == FR_OUT_OF_TOKENS)
        s->last_state = state_at(&s->history, s->length - 1);
    release_pages(e, s);
    if (e->decoder.slots) e->slot_is_taken[s->slot] = false;
    memmove(&e->running[index], &e->running[index + 1],
            (size_t)(--e->running_count - index) * sizeof(sequence *));
}

void announce(fr_engine *e, sequence *s) {
    if (s->is_ready) return;
    s->is_ready = true, s->next_ready = NULL;
    *e->ready_end = s, e->ready_end = &s->next_ready;
}

void collect(fr_engine *e) {
    for (int64_t i = 0; i < e->running_count; i++) {
        sequence *s = e->running[i];
        if (s->finish || (s->request.streams && s->news_count)) announce(e, s);
        if (s->finish) stop_running(e, i--);
    }
}

static void slide(fr_engine *e, sequence *s) {
    if (!e->decoder.window || !has_engines_pages(e, s)) return;
    while ((s->first_page + 1) * e->pages.size <= s->held - e->decoder.window + 1)
        release_page(&e->pages, s->table[s->first_page++]);
    /* A draft model that lags then attends rows that it never computed, which only makes its guesses worse.
     */
    s->draft_held = fr_max(s->draft_held, s->first_page * e->pages.size);
}

/* Only prompts are shared, since attention sums a generated token's row in another order. */
void publish_and_slide(fr_engine *e, sequence *s) {
    const int64_t size = e->pages.size;
    while (s->publishes && (s->published_pages + 1) * size <= fr_min(s->held, s->prompt_length)) {
        const int64_t first = s->published_pages * size, state = state_at(&s->history, first + size);
        s->published =
            publish_page(&e->pages, s->table[s->published_pages++], s->published, s->tokens + first);
        if (state != NO_PAGE && next_snapshot(e, s, first) == first + size)
            publish_page(&e->states, state, s->published, s->tokens);
    }
    slide(e, s);
}

/* How much of the prompt others have left in pages, and also in a state if the model has those. */
static int64_t find_prefix(const fr_engine *e, sequence *s, int64_t *state) {
    const int64_t size = e->pages.size;
    int64_t length = 0;
    prefix before = {s->request.adapter, 0};
    for (s->matched = 0; s->publishes && s->matched + size <= sharable(s);) {
        const int64_t number = find_page(&e->pages, before, s->tokens + s->matched);
        if (number == NO_PAGE) break;
        before.serial = e->pages.all[number].serial, s->matched += size;
        const int64_t found = find_page(&e->states, before, s->tokens);
        if (found != NO_PAGE || !e->states.count) length = s->matched, *state = found;
    }
    return length;
}

static void start_from(sequence *s, int64_t state) { s->history = (history){1, {{s->held, state}}}; }

static void share_prefix(fr_engine *e, sequence *s) {
    s->published = (prefix){s->request.adapter, 0}, s->published_pages = 0, s->publishes = shares(e, s);
    if (e->states.count && s->held) start_from(s, s->request.state);
    int64_t state = NO_PAGE;
    const int64_t size = e->pages.size, length = find_prefix(e, s, &state);
    if (!length || !grow(&s->table, &s->table_capacity, length / size, sizeof *s->table)) return;
    while (s->held < length) {
        const int64_t number = find_page(&e->pages, s->published, s->tokens + s->held);
        share_page(&e->pages, s->table[s->page_count++] = number);
        if (s->draft_held == s->held && e->pages.all[number].has_draft_rows && !e->draft.states)
            s->draft_held += size;
        s->published.serial = e->pages.all[number].serial, s->published_pages++, s->held += size;
    }
    if (state != NO_PAGE) share_page(&e->states, state), start_from(s, state);
    slide(e, s);
}

static bool will_publish(const sequence *other, const sequence *s, int64_t end) {
    return other->publishes && other->held < end && end <= fr_min(other->prompt_length, sharable(s)) &&
           other->request.adapter == s->request.adapter &&
           memcmp(other->tokens, s->tokens, (size_t)end * sizeof *s->tokens) == 0;
}

/* Whether a running sequence is about to publish its next page or a state, as one answer does for the others.
 */
static bool had_better_wait(const fr_engine *e, const sequence *s) {
    for (int64_t i = 0; s->publishes && i < e->running_count; i++) {
        const sequence *other = e->running[i];
        const int64_t snapshot = next_snapshot(e, other, other->held);
        if (will_publish(other, s, s->matched + e->pages.size) ||
            (snapshot > s->held && will_publish(other, s, snapshot)))
            return true;
    }
    return false;
}

/* Of its positions still to compute, how many this step takes. */
static int64_t rows_within(const fr_engine *e, const sequence *s, int64_t budget) {
    const int64_t scored = s->reported - 1; /* the first row whose logits are needed */
    int64_t end = fr_min(s->length, s->end - 1);
    if (!e->decoder.slots) return fr_min(fr_min(end, scored + MOST_SCORED_ROWS) - s->held, budget);
    const int64_t chunk = e->options.step_tokens - e->options.step_requests + 1;
    end = s->held < s->prompt_length && !s->request.scores_prompt ? fr_min(s->held + chunk, s->prompt_length)
                                                                  : s->held + 1;
    return end - s->held <= budget ? end - s->held : 0;
}

static void fail_for_pages(const fr_engine *e, sequence *s, int64_t positions) {
    if (fr_ceil_div(positions, e->pages.size) - s->page_count <= e->pages.unused)
        fail_sequence(s, "out of memory for a table of pages");
    else
        fail_sequence(s, "the request filled the KV cache, which holds %lld tokens",
                      (long long)e->pages.count * e->pages.size);
}

static void preempt(fr_engine *e, int64_t index) {
    sequence *s = e->running[index], **link = &e->waiting;
    stop_running(e, index);
    while (*link && (*link)->arrival < s->arrival) link = &(*link)->next_waiting;
    if (!(s->next_waiting = *link)) e->waiting_end = &s->next_waiting;
    *link = s;
    e->counts.waiting++, e->counts.restarts++;
}

/* The youngest from `index` on that would free any page, or -1. */
static int64_t youngest_from(const fr_engine *e, int64_t index) {
    for (int64_t i = e->running_count - 1; i >= index; i--)
        if (has_engines_pages(e, e->running[i])) return i;
    return -1;
}

static bool is_alone(const fr_engine *e, const sequence *s) {
    for (int64_t i = 0; i < e->running_count; i++)
        if (e->running[i] != s && has_engines_pages(e, e->running[i])) return false;
    return true;
}

/* Gives false if the sequence itself had to wait. */
static bool find_pages(fr_engine *e, int64_t index) {
    sequence *s = e->running[index];
    while (!reserve_pages(e, s, s->held + s->rows)) {
        if (is_alone(e, s)) {
            /* Within a window, a shorter chunk needs fewer. */
            if (s->rows > 1) {
                s->rows /= 2;
                continue;
            }
            fail_for_pages(e, s, s->held + s->rows);
            break;
        }
        const int64_t victim = youngest_from(e, index);
        preempt(e, victim);
        if (victim == index) return false;
    }
    return true;
}

static void start_running(fr_engine *e, sequence *s) {
    for (s->slot = 0; e->decoder.slots && e->slot_is_taken[s->slot];) s->slot++;
    if (e->decoder.slots) e->slot_is_taken[s->slot] = true;
    if (!s->has_run) s->shared = s->held, s->has_run = true;
    int64_t i = e->running_count++;
    for (; i > 0 && e->running[i - 1]->arrival > s->arrival; i--) e->running[i] = e->running[i - 1];
    e->running[i] = s;
}

/* A long prompt leaves half of each step to those that came later. */
static int64_t half_of(const fr_engine *e) {
    return fr_ceil_div(e->options.step_tokens, e->decoder.slots ? 1 : 2);
}

/* A sequence starts only with pages for all its tokens, so that it seldom has to stop again. One that is
 * alone has nothing to wait for. */
static void admit(fr_engine *e, int64_t budget) {
    int64_t looks = 4 * e->options.step_requests;
    for (sequence **link = &e->waiting;
         *link && budget > 0 && looks-- > 0 && e->running_count < e->options.step_requests;) {
        sequence *s = *link;
        share_prefix(e, s);
        if (had_better_wait(e, s)) {
            release_pages(e, s);
            link = &s->next_waiting;
            continue;
        }
        const int64_t positions =
            fr_min(s->length, e->decoder.window ? s->held + e->options.step_tokens : INT64_MAX);
        if (!reserve_pages(e, s, positions) && !is_alone(e, s)) {
            release_pages(e, s);
            return;
        }
        if (!(*link = s->next_waiting)) e->waiting_end = link;
        e->counts.waiting--;
        start_running(e, s);
        budget -= fr_min(s->length - s->held, half_of(e));
    }
}

static bool make_room(sequence *s) {
    const int64_t news = s->news_count + fr_max(s->held + s->rows + 1 - s->reported, 0) + MOST_DRAFTS;
    return grow(&s->tokens, &s->capacity, s->length + MOST_DRAFTS + 1, sizeof *s->tokens) &&
           grow(&s->news, &s->news_capacity, news * (1 + s->request.alternatives), sizeof *s->news);
}

void schedule(fr_engine *e) {
    int64_t budget = e->options.step_tokens, prompts = 0, asked = 0;
    const int64_t half = half_of(e);
    for (int64_t i = 0; i < e->running_count; i++)
        asked += fr_min(e->running[i]->length - e->running[i]->held, half);
    admit(e, budget - asked);
    for (int64_t i = 0; i < e->running_count; i++) is_decoding(e->running[i]) ? budget-- : prompts++;
    for (int64_t i = 0; i < e->running_count; i++) {
        sequence *s = e->running[i];
        s->drafts = s->guesses = 0, s->rows = 1;
        if (!is_decoding(s)) {
            const bool leaves_half = --prompts > 0 && s->length - s->held > e->options.step_tokens;
            budget -= s->rows = rows_within(e, s, leaves_half ? fr_min(budget, half) : budget);
        }
        if (!make_room(s))
            fail_sequence(s, "out of memory for its tokens");
        else if (!find_pages(e, i))
            i--;
    }
    collect(e);
    plan_states(e);
}
