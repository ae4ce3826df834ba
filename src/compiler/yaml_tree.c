/* Builds a tree from libyaml's events. An alias shares its node, and counts at its expanded size. */
#include "source.h"

#include <yaml.h>

typedef struct reader {
    compiler *c;
    source *file;
    yaml_parser_t parser;
    yaml_event_t event;
    map anchors; /* to a cell that holds the latest node of that name */
    size_t nodes, bytes;
} reader;

static node *node_at(reader *r, yaml_mark_t mark) {
    node *n = NEW(r->c->memory, node);
    *n = (node){.file = r->file, .line = mark.line, .column = mark.column, .nodes = 1, .height = 1};
    return n;
}

static yaml_mark_t mark_of_byte(const source *file, size_t offset) {
    yaml_mark_t mark = {0};
    for (size_t i = 0; i < offset && i < file->size; i++) {
        mark.column += ((unsigned char)file->text[i] & 0xC0) != 0x80;
        if (file->text[i] == '\n') mark = (yaml_mark_t){.line = mark.line + 1};
    }
    return mark;
}

static const char *advice(const reader *r) {
    const char *line = r->file->text, *problem = r->parser.problem;
    for (size_t i = 0; i < r->parser.problem_mark.line && strchr(line, '\n'); i++)
        line = strchr(line, '\n') + 1;
    if (memchr(line, '\t', strspn(line, " \t-")))
        return "; YAML is indented with spaces, and this line has a tab";
    if (r->parser.context && strstr(r->parser.context, "flow"))
        return "; inside {} or [], quote a pattern or expression, or write it in block style, one a line";
    if (r->parser.context && strstr(r->parser.context, "alias")) return "; quote text that begins with *";
    if (strstr(problem, "mapping values")) return "; quote text that contains \": \"";
    if (strstr(problem, "expected key") || strstr(problem, "expected '-'"))
        return "; check the indentation, and quote the whole of any text that begins with [, { or a quote "
               "mark";
    return "";
}

static bool advance(reader *r) {
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event)) return true;
    if (!r->parser.problem) return error(r->c, at(NULL), "out of memory");
    r->file->misencoded = r->parser.error == YAML_READER_ERROR;
    if (r->file->misencoded)
        return error(r->c, at(node_at(r, mark_of_byte(r->file, r->parser.problem_offset))),
                     "%s; a manifest is UTF-8 text", r->parser.problem);
    return error(r->c, at(node_at(r, r->parser.problem_mark)), "invalid YAML: %s%s", r->parser.problem,
                 advice(r));
}

static bool count_towards_limits(reader *r, const node *where, size_t nodes, size_t bytes, size_t depth) {
    r->nodes += nodes;
    r->bytes += bytes;
    if (depth > MAX_NESTING)
        return error(r->c, at(where), "nesting is deeper than the limit of %d", MAX_NESTING);
    if (r->nodes > MAX_NODES || r->bytes > MAX_EXPANDED_BYTES)
        return error(r->c, at(where),
                     "with its aliases expanded, the file passes the limit of %d nodes or %d MiB", MAX_NODES,
                     MAX_EXPANDED_BYTES >> 20);
    return true;
}

static void merge_into(compiler *c, node *mapping, map *keys, const node *other) {
    if (other->kind == SEQUENCE) {
        EACH (const node *, item, other->children) merge_into(c, mapping, keys, *item);
        return;
    }
    EACH_PAIR (key, value, as_mapping(c, other, "a merge key")) {
        if (map_add(c->memory, keys, key->text, key)) continue;
        PUSH(c->memory, mapping->children, key);
        PUSH(c->memory, mapping->children, value);
    }
}

/* Drops keys that are repeated or are not text, and applies `<<`, whose keys come first unless overridden. */
static void settle_keys(compiler *c, node *mapping) {
    node given = *mapping;
    map keys = {0};
    memset(&mapping->children, 0, sizeof mapping->children);
    EACH_PAIR (key, value, &given) {
        const node *first = key->kind == SCALAR ? map_add(c->memory, &keys, key->text, key) : NULL;
        if (key->kind != SCALAR) error(c, at(key), "a key must be text");
        if (first) error(c, at(key), "`%s` is repeated; it is first on line %zu", key->text, first->line + 1);
    }
    EACH_PAIR (key, value, &given) {
        if (key->kind != SCALAR || map_get(&keys, key->text) != key) continue;
        if (same(key->text, "<<") && !key->quoted) {
            merge_into(c, mapping, &keys, value);
        } else {
            PUSH(c->memory, mapping->children, key);
            PUSH(c->memory, mapping->children, value);
        }
    }
}

static const node *read_node(reader *r, size_t depth, bool in_flow);

static bool read_children(reader *r, node *n, size_t depth, bool in_flow) {
    while (advance(r)) {
        if (r->event.type == YAML_SEQUENCE_END_EVENT || r->event.type == YAML_MAPPING_END_EVENT) {
            if (n->kind == MAPPING) settle_keys(r->c, n);
            return true;
        }
        const node *child = read_node(r, depth + 1, in_flow);
        if (!child) return false;
        PUSH(r->c->memory, n->children, child);
        n->nodes += child->nodes;
        n->bytes += child->bytes;
        if (child->height >= n->height) n->height = child->height + 1;
    }
    return false;
}

static const char *anchor_name(reader *r, const yaml_char_t *anchor) {
    return anchor ? format(r->c->memory, "%s", (const char *)anchor) : NULL;
}

static bool has_tag(const yaml_event_t *e) {
    if (e->type == YAML_SCALAR_EVENT) return e->data.scalar.tag;
    return e->type == YAML_MAPPING_START_EVENT ? e->data.mapping_start.tag : e->data.sequence_start.tag;
}

static const node *read_node(reader *r, size_t depth, bool in_flow) {
    const yaml_event_t *e = &r->event;
    node *n = node_at(r, e->start_mark);
    n->in_flow = in_flow;
    if (e->type == YAML_ALIAS_EVENT) {
        const char *name = (const char *)e->data.alias.anchor;
        const node **cell = map_get(&r->anchors, name);
        if (!cell) error(r->c, at(n), "no anchor is named `%s`; quote text that begins with *", name);
        return cell && count_towards_limits(r, n, (*cell)->nodes, (*cell)->bytes, depth + (*cell)->height - 1)
                   ? *cell
                   : NULL;
    }
    if (!count_towards_limits(r, n, 1, e->type == YAML_SCALAR_EVENT ? e->data.scalar.length : 0, depth))
        return NULL;

    /* libyaml takes a tag out of the text, which would turn the clause `! causal` into `causal`. */
    if (has_tag(e)) {
        error(r->c, at(n), "YAML reads ! as a tag, and a manifest has none; write `not`, or quote the text");
        return NULL;
    }

    const char *anchor;
    if (e->type == YAML_SCALAR_EVENT) {
        anchor = anchor_name(r, e->data.scalar.anchor);
        n->bytes = e->data.scalar.length;
        n->text = copy_text(r->c->memory, (const char *)e->data.scalar.value, n->bytes);
        n->quoted = e->data.scalar.style != YAML_PLAIN_SCALAR_STYLE;
        n->block = e->data.scalar.style == YAML_LITERAL_SCALAR_STYLE ||
                   e->data.scalar.style == YAML_FOLDED_SCALAR_STYLE;
        if (strlen(n->text) != n->bytes) error(r->c, at(n), "text must not contain a NUL character");
    } else {
        bool is_mapping = e->type == YAML_MAPPING_START_EVENT;
        n->kind = is_mapping ? MAPPING : SEQUENCE;
        anchor = anchor_name(r, is_mapping ? e->data.mapping_start.anchor : e->data.sequence_start.anchor);
        bool flow = is_mapping ? e->data.mapping_start.style == YAML_FLOW_MAPPING_STYLE
                               : e->data.sequence_start.style == YAML_FLOW_SEQUENCE_STYLE;
        if (!read_children(r, n, depth, flow)) return NULL;
    }
    if (anchor) {
        map_add(r->c->memory, &r->anchors, anchor, allocate(r->c->memory, sizeof(node *)));
        *(const node **)map_get(&r->anchors, anchor) = n;
    }
    return n;
}

static const node *read_document(reader *r) {
    const node *root = NULL;
    while (advance(r)) {
        yaml_event_type_t type = r->event.type;
        if (type == YAML_STREAM_END_EVENT) {
            if (!root) error(r->c, at(node_at(r, (yaml_mark_t){0})), "the manifest is empty");
            return root;
        }
        if (type == YAML_STREAM_START_EVENT || type == YAML_DOCUMENT_START_EVENT ||
            type == YAML_DOCUMENT_END_EVENT)
            continue;
        const node *n = read_node(r, 1, false);
        if (!n) return NULL;
        if (is_null(n)) continue;
        if (root) {
            error(r->c, at(n),
                  "a manifest is one YAML document, and this is a second; list other files under `include`");
            return NULL;
        }
        root = n;
    }
    return NULL;
}

const node *parse_yaml(compiler *c, source *file) {
    if (starts_with(file->text, "\xFF\xFE") || starts_with(file->text, "\xFE\xFF")) {
        error(c, at(NULL), "%s is UTF-16; save it as UTF-8", file->path);
        return NULL;
    }
    if (starts_with(file->text, "\xEF\xBB\xBF")) {
        file->text += 3;
        file->size -= 3;
    }
    reader r = {.c = c, .file = file};
    if (!yaml_parser_initialize(&r.parser)) {
        error(c, at(NULL), "out of memory");
        return NULL;
    }
    yaml_parser_set_encoding(&r.parser, YAML_UTF8_ENCODING);
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)file->text, file->size);
    const node *root = read_document(&r);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return root;
}
