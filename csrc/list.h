/* Intrusive circular lists. A link that is in no list points at itself. */
#ifndef FP_LIST_H
#define FP_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct fp_link {
    struct fp_link *next, *prev;
} fp_link;

#define FP_CONTAINER(pointer, type, member)                                                        \
    ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

static inline void fp_link_init(fp_link *link) { link->next = link->prev = link; }

static inline bool fp_list_empty(const fp_link *list) { return list->next == list; }

static inline bool fp_linked(const fp_link *link) { return link->next != link; }

static inline void fp_link_after(fp_link *place, fp_link *link) {
    link->prev = place;
    link->next = place->next;
    place->next->prev = link;
    place->next = link;
}

static inline void fp_list_append(fp_link *list, fp_link *link) { fp_link_after(list->prev, link); }

/* Harmless on a link that is in no list. */
static inline void fp_unlink(fp_link *link) {
    link->prev->next = link->next;
    link->next->prev = link->prev;
    fp_link_init(link);
}

/* The list must not be empty. */
static inline fp_link *fp_list_pop(fp_link *list) {
    fp_link *link = list->next;
    fp_unlink(link);
    return link;
}

/* Moves all of `from` to the end of `to`. */
static inline void fp_list_splice(fp_link *to, fp_link *from) {
    if (fp_list_empty(from))
        return;
    from->next->prev = to->prev;
    to->prev->next = from->next;
    from->prev->next = to;
    to->prev = from->prev;
    fp_link_init(from);
}

#endif
