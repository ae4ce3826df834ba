/* What the manifests of PyTorch, ExecuTorch and torch_npu have that ours do not. */
#include "model.h"

static const char *const MANIFEST_KEYS =
    "backend cpp_namespace class_name symint unsupported tocpu full_codegen ir_gen "
    "non_native use_out_as_primary device_guard extra_headers all_version quant";
static const char *const ENTRY_KEYS =
    "variants python_module autogen structured structured_delegate structured_inherits device_guard "
    "cpp_no_default_args manual_cpp_binding "
    "manual_kernel_registration category_override use_const_ref_for_mutable_tensors precomputed "
    "ufunc_inner_loop wrap_impl op_api acl_op "
    "exposed internal_format_opapi impl_ns gen_opapi sparse type_alias dim_order_alias";
static const char *const DISPATCH_PREFIXES[] = {"Sparse", "Quantized", "NestedTensor",
                                                "Mkldnn", "Autograd",  "CompositeImplicitAutogradNested"};

bool is_foreign_manifest(const node *root) {
    if (root->kind != MAPPING) return true;
    return lookup(root, "custom") || lookup(root, "custom_autograd") || lookup(root, "supported") ||
           (lookup(root, "official") && !lookup(root, "ops"));
}

static bool pass_over(compiler *c, span where, const char *key) {
    if (!map_add(c->memory, &c->noted, key, key))
        note(c, where, "`%s` belongs to another project, and is passed over here and wherever it recurs",
             key);
    return true;
}

/* Other projects keep adding keys, so in their files only one that looks like a slip for ours is an error. */
static void report_key(compiler *c, const node *key, const char *theirs, const char *ours, bool foreign) {
    const bool known = is_among(key->text, theirs);
    const char *near = known ? "" : suggest(c->memory, key->text, split_words(c->memory, ours));
    if (known || (foreign && !*near))
        pass_over(c, at(key), key->text);
    else
        error(c, at(key), "unknown key `%s`%s", key->text, near);
}

void report_manifest_key(compiler *c, const node *key, const char *ours, bool foreign) {
    report_key(c, key, MANIFEST_KEYS, ours, foreign);
}

void report_entry_key(compiler *c, const node *key, const char *ours, bool foreign) {
    report_key(c, key, ENTRY_KEYS, ours, foreign);
}

bool pass_over_dispatch_key(compiler *c, token key) {
    bool known = is_among(key.text, "Meta MPS XPU XLA HPU IPU MTIA HIP Lazy Vulkan ZeroTensor");
    for (int i = 0; i < COUNT(DISPATCH_PREFIXES); i++) known |= starts_with(key.text, DISPATCH_PREFIXES[i]);
    return known && pass_over(c, key.where, key.text);
}

/* A kernel with an `arg_meta` serves only some dtypes, so only the general one is taken. */
void read_executorch_kernels(compiler *c, op *o, const node *kernels) {
    EACH (const node *, item, as_list(c, kernels, "`kernels`")->children) {
        const node *fields = as_mapping(c, *item, "an item of `kernels`"),
                   *name = lookup(fields, "kernel_name");
        EACH_PAIR (key, value, fields)
            if (!is_among(key->text, "arg_meta kernel_name"))
                error(c, at(key), "unknown key `%s`%s", key->text,
                      suggest(c->memory, key->text, split_words(c->memory, "arg_meta kernel_name")));
        if (!name)
            error(c, at(*item), "an item of `kernels` needs a `kernel_name`");
        else if (!is_null(lookup(fields, "arg_meta")))
            pass_over(c, at(*item), "arg_meta");
        else if (o->kernels[FR_BACKEND_CPU].name)
            error(c, at(name), "this operator already has a CPU kernel");
        else
            o->kernels[FR_BACKEND_CPU] = read_kernel_name(c, name);
    }
}
