/* The same store as store.py, as a native handler. Keys are spread over shards with a lock each, so
 * workers seldom meet. The handler takes one command a call, which lets the server stop between
 * any two for a client that is not reading. */
#include <ctype.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <pthread.h>

#include "fastpool.h"

enum { SHARDS = 64, MAX_REQUEST = 1 << 20, MAX_ARGUMENTS = 1024, ENTRY_OVERHEAD = 64 };
enum { INCOMPLETE = 0, MALFORMED = -1 };

typedef struct {
    const char *data;
    size_t size;
} word;

/* The key, and then the value as a ready-made reply. */
typedef struct entry {
    struct entry *next;
    uint64_t hash;
    uint32_t key_size, value_size, reply_size;
    char bytes[];
} entry;

typedef struct {
    pthread_mutex_t lock;
    entry **buckets;
    size_t count, mask;
    char padding[64]; /* keeps neighbours off one cache line */
} shard;

typedef struct {
    shard shards[SHARDS];
    uint64_t seed;
    _Atomic int64_t room;
} store;

/* A key's place, with its shard locked. */
typedef struct {
    shard *shard;
    entry **link;
    uint64_t hash;
} place;

store *store_create(int64_t max_bytes, uint64_t seed) {
    store *self = calloc(1, sizeof *self);
    for (int i = 0; self && i < SHARDS; i++) {
        pthread_mutex_init(&self->shards[i].lock, NULL);
        if (!(self->shards[i].buckets = calloc(1, sizeof(entry *))))
            return NULL;
    }
    if (self) {
        self->seed = seed;
        self->room = max_bytes;
    }
    return self;
}

static place lock_key(store *self, word key) {
    uint64_t hash = self->seed;
    for (size_t i = 0; i < key.size; i++) {
        hash = (hash ^ (unsigned char)key.data[i]) * 0x9e3779b97f4a7c15u;
        hash ^= hash >> 32;
    }
    place at = {&self->shards[hash % SHARDS], NULL, hash / SHARDS};
    pthread_mutex_lock(&at.shard->lock);
    for (at.link = &at.shard->buckets[at.hash & at.shard->mask]; *at.link;
         at.link = &(*at.link)->next)
        if ((*at.link)->hash == at.hash && (*at.link)->key_size == key.size &&
            !memcmp((*at.link)->bytes, key.data, key.size))
            break;
    return at;
}

static void unlock(place at) { pthread_mutex_unlock(&at.shard->lock); }

static void grow(shard *self) {
    size_t mask = 2 * self->mask + 1;
    entry **buckets = calloc(mask + 1, sizeof *buckets);
    if (!buckets)
        return; /* the chains just get longer */
    for (size_t i = 0; i <= self->mask; i++) {
        for (entry *item = self->buckets[i], *next; item; item = next) {
            next = item->next;
            item->next = buckets[item->hash & mask];
            buckets[item->hash & mask] = item;
        }
    }
    free(self->buckets);
    self->buckets = buckets;
    self->mask = mask;
}

static char *value_of(entry *item) {
    return item->bytes + item->key_size + item->reply_size - item->value_size - 2;
}

static bool put(store *self, place at, word key, word value) {
    entry *old = *at.link, *item = NULL;
    if (old && old->value_size == value.size) {
        memcpy(value_of(old), value.data, value.size);
        return true;
    }
    int64_t growth = (int64_t)value.size +
                     (old ? -(int64_t)old->value_size : (int64_t)key.size + ENTRY_OVERHEAD);
    if (atomic_fetch_sub(&self->room, growth) >= growth || growth <= 0)
        item = malloc(sizeof *item + key.size + value.size + 16);
    if (!item) {
        self->room += growth;
        return false;
    }
    size_t header = (size_t)snprintf(item->bytes + key.size, 14, "$%u\r\n", (unsigned)value.size);
    item->next = old ? old->next : NULL;
    item->hash = at.hash;
    item->key_size = (uint32_t)key.size;
    item->value_size = (uint32_t)value.size;
    item->reply_size = (uint32_t)(header + value.size + 2);
    memcpy(item->bytes, key.data, key.size);
    memcpy(value_of(item), value.data, value.size);
    memcpy(value_of(item) + value.size, "\r\n", 2);
    *at.link = item;
    if (!old && ++at.shard->count > at.shard->mask)
        grow(at.shard);
    free(old);
    return true;
}

static bool drop(store *self, word key) {
    place at = lock_key(self, key);
    entry *old = *at.link;
    if (old) {
        *at.link = old->next;
        at.shard->count--;
        self->room += old->key_size + old->value_size + ENTRY_OVERHEAD;
    }
    unlock(at);
    bool found = old != NULL;
    free(old);
    return found;
}

/* Only a number that reads back the same, as in Redis. */
static bool to_integer(word text, int64_t *number) {
    char copy[24] = {0}, back[24];
    if (text.size >= sizeof copy)
        return false;
    *number = strtoll(memcpy(copy, text.data, text.size), NULL, 10);
    return (size_t)sprintf(back, "%" PRId64, *number) == text.size && !strcmp(back, copy);
}

static void say(fp_call *call, const char *text) { call->reply(call, text, strlen(text)); }

static void say_number(fp_call *call, char kind, int64_t number) {
    char text[32];
    call->reply(call, text, (size_t)sprintf(text, "%c%" PRId64 "\r\n", kind, number));
}

static void add(fp_call *call, word key, word amount) {
    place at = lock_key(call->user_data, key);
    int64_t total = 0, step;
    char digits[24];
    if ((*at.link && !to_integer((word){value_of(*at.link), (*at.link)->value_size}, &total)) ||
        !to_integer(amount, &step) ||
        (step > 0 ? total > INT64_MAX - step : total < INT64_MIN - step))
        say(call, "-ERR value is not an integer or out of range\r\n");
    else if (put(call->user_data, at, key,
                 (word){digits, (size_t)sprintf(digits, "%" PRId64, total + step)}))
        say_number(call, ':', total + step);
    else
        say(call, "-OOM the store is full\r\n");
    unlock(at);
}

static bool is(word text, const char *name) {
    size_t i = 0;
    while (i < text.size && name[i] && toupper((unsigned char)text.data[i]) == name[i])
        i++;
    return i == text.size && !name[i];
}

/* A connection's `state` is not NULL once it has asked for version 3 of the protocol. */
static void execute(fp_call *call, const word *words, size_t count) {
    store *self = call->user_data;
    if (count == 2 && is(words[0], "GET")) {
        place at = lock_key(self, words[1]);
        if (*at.link)
            call->reply(call, (*at.link)->bytes + (*at.link)->key_size, (*at.link)->reply_size);
        else
            say(call, call->state ? "_\r\n" : "$-1\r\n");
        unlock(at);
    } else if (count == 3 && is(words[0], "SET")) {
        place at = lock_key(self, words[1]);
        bool stored = put(self, at, words[1], words[2]);
        unlock(at);
        say(call, stored ? "+OK\r\n" : "-OOM the store is full\r\n");
    } else if ((count == 2 && is(words[0], "INCR")) || (count == 3 && is(words[0], "INCRBY"))) {
        add(call, words[1], count == 3 ? words[2] : (word){"1", 1});
    } else if (count > 1 && is(words[0], "DEL")) {
        int64_t dropped = 0;
        for (size_t i = 1; i < count; i++)
            dropped += drop(self, words[i]);
        say_number(call, ':', dropped);
    } else if (count == 1 && is(words[0], "PING")) {
        say(call, "+PONG\r\n");
    } else if (count == 2 && is(words[0], "PING")) {
        say_number(call, '$', (int64_t)words[1].size);
        call->reply(call, words[1].data, words[1].size);
        say(call, "\r\n");
    } else if (count == 2 && is(words[0], "HELLO") && (is(words[1], "2") || is(words[1], "3"))) {
        call->state = is(words[1], "3") ? self : NULL;
        say(call, call->state ? "%3\r\n" : "*6\r\n");
        say(call,
            "$6\r\nserver\r\n$7\r\nkvstore\r\n$7\r\nversion\r\n$5\r\n1.0.0\r\n$5\r\nproto\r\n");
        say_number(call, ':', call->state ? 3 : 2);
    } else if (count) {
        say(call, "-ERR unknown command, or wrong number of arguments\r\n");
    }
}

/* These return how many bytes they took, or INCOMPLETE or MALFORMED. */

static ptrdiff_t parse_length(const char *data, size_t size, char kind, size_t *length) {
    const char *end = memchr(data, '\n', size);
    if (!end)
        return INCOMPLETE;
    if (data[0] != kind || end - data < 3 || end[-1] != '\r')
        return MALFORMED;
    *length = 0;
    for (const char *digit = data + 1; digit < end - 1; digit++)
        if (*digit < '0' || *digit > '9' ||
            (*length = 10 * *length + (size_t)(*digit - '0')) > MAX_REQUEST)
            return MALFORMED;
    return end + 1 - data;
}

static ptrdiff_t parse_typed(const char *data, size_t size, word *words, size_t *count) {
    const char *end = memchr(data, '\n', size);
    for (const char *at = data; end && at < end; at++) {
        const char *start = at;
        while (!isspace((unsigned char)*at))
            at++;
        if (at > start && *count == MAX_ARGUMENTS)
            return MALFORMED;
        if (at > start)
            words[(*count)++] = (word){start, (size_t)(at - start)};
    }
    return end ? end + 1 - data : INCOMPLETE;
}

static ptrdiff_t parse(const char *data, size_t size, word *words, size_t *count) {
    if (data[0] != '*')
        return parse_typed(data, size, words, count);
    ptrdiff_t step = parse_length(data, size, '*', count);
    size_t at = (size_t)step;
    if (step > 0 && *count > MAX_ARGUMENTS)
        return MALFORMED;
    for (size_t i = 0; step > 0 && i < *count; i++) {
        if ((step = parse_length(data + at, size - at, '$', &words[i].size)) <= 0)
            break;
        words[i].data = data + at + step;
        at += (size_t)step + words[i].size + 2;
        if (at > size)
            return at > MAX_REQUEST ? MALFORMED : INCOMPLETE;
        if (memcmp(data + at - 2, "\r\n", 2))
            return MALFORMED;
    }
    return step > 0 ? (ptrdiff_t)at : step;
}

ptrdiff_t store_handle(fp_call *call, const char *data, size_t size) {
    word words[MAX_ARGUMENTS];
    size_t count = 0;
    if (!data)
        return 0;
    ptrdiff_t taken = parse(data, size < MAX_REQUEST ? size : MAX_REQUEST, words, &count);
    if (taken == MALFORMED || (taken == INCOMPLETE && size >= MAX_REQUEST)) {
        say(call, "-ERR Protocol error: malformed, or larger than 1 MiB\r\n");
        call->close(call);
        return (ptrdiff_t)size;
    }
    if (taken)
        execute(call, words, count);
    return taken;
}
