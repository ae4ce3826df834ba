/* Bad elements that a device found. A call cannot wait for its device, so a later one raises. */
#include "context.h"

static fr_report *_Atomic reports;

const char *watch_report(fr_context *ctx, fr_report *report) {
    if (!__atomic_exchange_n(&report->watched, 1, __ATOMIC_RELAXED)) {
        report->next = atomic_load(&reports);
        while (!atomic_compare_exchange_weak(&reports, &report->next, report)) continue;
    }
    return context_of(ctx)->label;
}

fr_status fr_check_reports(fr_context *ctx) {
    for (fr_report *report = atomic_load(&reports); report; report = report->next) {
        int32_t filed = FR_REPORT_FILED;
        if (__atomic_load_n(&report->progress, __ATOMIC_RELAXED) != filed ||
            !__atomic_compare_exchange_n(&report->progress, &filed, FR_REPORT_CLAIMED, false,
                                         __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
            continue;
        fr_fail(ctx, "in an earlier call of %s, the device found that %s fails (element %lld is %lld)",
                report->label, report->clause, (long long)report->element, (long long)report->value);
        __atomic_store_n(&report->progress, FR_REPORT_EMPTY, __ATOMIC_RELEASE);
        return FR_ERROR;
    }
    return FR_OK;
}
