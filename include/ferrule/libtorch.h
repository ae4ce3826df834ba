/* Operator libraries in a C++ program that has libtorch and no Python. Link with -lferrule_torch -lferrule.
 *
 *     ferrule::register_library("path/to/built/library");
 *
 * PyTorch's C ABI can neither tag a schema nor carry a Scalar or a Generator. So that much is C++, which your
 * program compiles against its own libtorch. */
#ifndef FERRULE_LIBTORCH_H
#define FERRULE_LIBTORCH_H

#include <ferrule/host.h>

FR_BEGIN_C

/* Finds the libtorch that the process has loaded. It also fails if `library`, which may be NULL, needs
 * Python.
 */
FR_EXPORT fr_status fr_torch_attach(fr_context *ctx, const fr_library *library);

/* PyTorch gives a kernel no data, so an operator has one of a fixed number of slots. -1 if none is free. */
FR_EXPORT int fr_torch_take_slot(void);
FR_EXPORT int fr_torch_free_slots(void);

/* Points a slot at an operator. A call in progress finishes with the one that it began with. */
FR_EXPORT void fr_torch_set_slot(int slot, const fr_op *op);

/* Makes a slot the kernel of ns::name for a dispatch key. Gives a handle for fr_torch_unregister, or NULL. */
FR_EXPORT void *fr_torch_register(fr_context *ctx, int slot, const char *ns, const char *name,
                                  const char *key);
FR_EXPORT void fr_torch_unregister(void *registration);

/* The schema that a slot serves if `op` has a Scalar or a Generator: each is the words of its struct, as an
 * `int[]`. It is "" for any other operator, unless `is_needed`, and belongs to the context. NULL on failure.
 */
FR_EXPORT const char *fr_torch_lowered_schema(fr_context *ctx, const fr_op *op, bool is_needed);

FR_END_C

#ifdef __cplusplus

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <cmath>
#include <cstring>
#include <mutex>
#include <set>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>
#include <utility>

namespace ferrule {
namespace detail {

constexpr auto ANY_DEVICE = c10::DispatchKey::CompositeExplicitAutograd;

inline c10::IValue to_words(const char *type, const c10::IValue &value) {
    if (*type == FR_TYPE_GENERATOR) {
        const at::Tensor drawn =
            at::empty({2}, at::kLong).random_(INT64_MIN, std::nullopt, value.toOptional<at::Generator>());
        return std::vector<int64_t>(drawn.const_data_ptr<int64_t>(), drawn.const_data_ptr<int64_t>() + 2);
    }
    if (value.isNone() || !strchr(type, FR_TYPE_SCALAR)) return value;
    type += *type == FR_TYPE_OPTIONAL;
    if (*type == FR_TYPE_LIST) {
        c10::impl::GenericList items(c10::AnyType::get());
        for (const c10::IValue &item : value.toListRef()) items.push_back(to_words(type + 1, item));
        return items;
    }
    const at::Scalar given = value.toScalar();
    const c10::complex<double> number = given.toComplexDouble();
    const bool is_whole = given.isIntegral(true);
    const fr_scalar scalar = {given.isBoolean()   ? FR_BOOL
                              : is_whole          ? FR_INT64
                              : given.isComplex() ? FR_COMPLEX128
                                                  : FR_FLOAT64,
                              0,
                              is_whole                            ? given.toLong()
                              : std::fabs(number.real()) < 0x1p63 ? (int64_t)number.real()
                                                                  : 0,
                              number.real(), number.imag()};
    std::vector<int64_t> words(sizeof scalar / sizeof(int64_t));
    memcpy(words.data(), &scalar, sizeof scalar);
    return words;
}

inline c10::IValue from_words(const char *type, const c10::TypePtr &declared, const c10::IValue &value) {
    if (value.isNone() || !strchr(type, FR_TYPE_SCALAR)) return value;
    if (*type == FR_TYPE_OPTIONAL) return from_words(type + 1, declared->containedType(0), value);
    if (*type == FR_TYPE_LIST) {
        c10::impl::GenericList items(declared->containedType(0));
        for (const c10::IValue &item : value.toListRef())
            items.push_back(from_words(type + 1, items.elementType(), item));
        return items;
    }
    int64_t words[sizeof(fr_scalar) / sizeof(int64_t)];
    for (size_t i = 0; i < std::size(words); i++) words[i] = value.toListRef()[i].toInt();
    fr_scalar scalar;
    memcpy(&scalar, words, sizeof scalar);
    switch (scalar.dtype) {
    case FR_BOOL: return scalar.integer != 0;
    case FR_INT64: return scalar.integer;
    case FR_FLOAT64: return scalar.real;
    default:
        TORCH_CHECK(scalar.dtype == FR_COMPLEX128,
                    "a Scalar's dtype must be FR_BOOL, FR_INT64, FR_FLOAT64 or FR_COMPLEX128");
        return c10::complex<double>(scalar.real, scalar.imaginary);
    }
}

struct Lower final : c10::OperatorKernel {
    const fr_op *op;
    c10::OperatorHandle lowered;

    Lower(const fr_op *of, c10::OperatorHandle through) : op(of), lowered(std::move(through)) {}

    void operator()(const c10::OperatorHandle &self, c10::DispatchKeySet, torch::jit::Stack *stack) {
        c10::IValue *values = stack->data() + stack->size() - op->argument_count;
        for (int i = 0; i < op->argument_count; i++) values[i] = to_words(op->arguments[i].type, values[i]);
        /* The runtime picks the device's kernel itself, so any key will do. */
        lowered.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
        values = stack->data() + stack->size() - op->result_count;
        for (int i = 0; i < op->result_count; i++)
            values[i] = from_words(op->results[i].type, self.schema().returns()[i].type(), values[i]);
    }
};

/* PyTorch's fallback marks only results, so backward would pass through a written tensor as if untouched. */
inline void refuse_gradients(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                             torch::jit::Stack *stack) {
    const auto &arguments = op.schema().arguments();
    for (size_t i = 0; at::GradMode::is_enabled() && i < arguments.size(); i++)
        torch::jit::peek(*stack, i, arguments.size()).visit([&](const c10::IValue &value) {
            TORCH_CHECK(!value.isTensor() || !value.toTensor().requires_grad(), op.operator_name(), ": ",
                        arguments[i].name(),
                        " requires grad, but gradients need Python; use c10::InferenceMode");
            return false;
        });
    at::AutoDispatchBelowAutograd below;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

/* Never destroyed, since that would undo what it has registered. */
inline torch::Library &fragment(const std::string &ns) {
    return *new torch::Library(torch::Library::FRAGMENT, ns, std::nullopt, "ferrule", 0);
}

inline bool is_defined(const std::string &name) {
    const size_t dot = name.find('.');
    return c10::Dispatcher::singleton()
        .findSchema({name.substr(0, dot), dot == name.npos ? "" : name.substr(dot + 1)})
        .has_value();
}

inline void define(fr_context *ctx, const fr_op *op) {
    const std::string ns(op->name, strcspn(op->name, ":")), lowered_ns = "_ferrule__" + ns;
    const char *lowered = fr_torch_lowered_schema(ctx, op, false);
    TORCH_CHECK(lowered, fr_error(ctx));
    bool writes = false;
    for (int i = 0; i < op->argument_count; i++) writes |= (op->arguments[i].flags & FR_PARAM_WRITTEN) != 0;
    /* One that gives nothing and writes nothing is called for some other effect, so TorchScript must keep it.
     */
    c10::FunctionSchema schema =
        torch::schema(op->schema, writes || op->result_count ? c10::AliasAnalysisKind::FROM_SCHEMA
                                                             : c10::AliasAnalysisKind::CONSERVATIVE);
    const c10::OperatorName lowered_name(lowered_ns + "::" + schema.name(), schema.overload_name());
    std::vector<at::Tag> tags;
    if (op->flags & FR_OP_RANDOM) tags.push_back(at::Tag::nondeterministic_seeded);
    torch::Library &library = fragment(ns).def(std::move(schema), std::as_const(tags));
    library.impl(op->label,
                 torch::dispatch(c10::DispatchKey::Autograd,
                                 writes ? torch::CppFunction::makeFromBoxedFunction<&refuse_gradients>()
                                        : torch::autograd::autogradNotImplementedFallback()));
    if (*lowered) {
        fragment(lowered_ns).def(lowered);
        auto kernel = std::make_unique<Lower>(op, *c10::Dispatcher::singleton().findSchema(lowered_name));
        library.impl(op->label, torch::dispatch(ANY_DEVICE,
                                                torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
    }
    const int slot = fr_torch_take_slot();
    TORCH_CHECK(slot >= 0, "this process cannot load more Ferrule operators, such as ", op->name);
    fr_torch_set_slot(slot, op);
    TORCH_CHECK(fr_torch_register(ctx, slot, (*lowered ? lowered_ns : ns).c_str(), op->label,
                                  "CompositeExplicitAutograd"),
                fr_error(ctx));
}

} // namespace detail

/* Defines a built library's operators in the dispatcher, once however often it is called. Throws c10::Error.
 */
inline void register_library(const std::string &path) {
    static std::mutex lock;
    static std::set<const fr_library *> registered;
    const std::lock_guard<std::mutex> locked(lock);
    const std::unique_ptr<fr_context, void (*)(fr_context *)> ctx(fr_context_new(fr_standalone_host()),
                                                                  fr_context_free);
    TORCH_CHECK(ctx, "out of memory");
    const fr_library *library = fr_library_open(ctx.get(), path.c_str());
    TORCH_CHECK(library && fr_torch_attach(ctx.get(), library) == FR_OK, fr_error(ctx.get()));
    if (registered.count(library)) return;
    for (uint32_t i = 0; i < library->op_count; i++)
        TORCH_CHECK(!detail::is_defined(library->ops[i]->name), library->ops[i]->name,
                    " is already defined, so ", path,
                    " cannot be registered; build it with another --namespace");
    for (uint32_t i = 0; i < library->op_count; i++) detail::define(ctx.get(), library->ops[i]);
    /* A compiled graph has this around each operator that both draws and writes. */
    if (!detail::is_defined("_ferrule_saved::barrier"))
        detail::fragment("_ferrule_saved")
            .def("barrier(Tensor x) -> Tensor")
            .impl("barrier",
                  torch::dispatch(detail::ANY_DEVICE, [](const at::Tensor &x) { return x.clone(); }));
    registered.insert(library);
}

} // namespace ferrule

#endif
#endif
