#include "storage/hasher.h"

#include <string.h>

#include "base/arithmetic.h"
#include "base/crc.h"
#include "base/error.h"

tl_status hasher_init(hasher *self, const published_hash *expected, uint64_t size, tl_error *error) {
    *self = (hasher){.expected = *expected, .size = size};
    if (hash_is_crc(expected->kind)) return TL_OK;
    TRY(os_digest_create(expected->kind, &self->part.digest, error));
    return expected->part_size ? os_digest_create(expected->kind, &self->whole.digest, error) : TL_OK;
}

void hasher_release(hasher *self) {
    os_digest_destroy(self->part.digest);
    os_digest_destroy(self->whole.digest);
}

uint64_t hasher_part_end(const hasher *self, uint64_t offset) {
    const uint64_t part = self->expected.part_size;
    return part ? smaller(offset - offset % part + part, self->size) : self->size;
}

static void add(running_hash *self, hash_kind kind, const uint8_t *bytes, uint64_t crc, uint32_t size) {
    if (self->digest)
        os_digest_add(self->digest, bytes, size);
    else
        self->crc = crc_combine(kind, self->crc, bytes ? crc_of(kind, bytes, size) : crc, size);
}

static void finish(running_hash *self, hash_kind kind, uint8_t *out) {
    if (self->digest) os_digest_finish(self->digest, out);
    for (size_t i = hash_size(kind); !self->digest && i-- > 0; self->crc >>= 8) out[i] = (uint8_t)self->crc;
}

void hasher_add(hasher *self, const uint8_t *bytes, uint64_t crc, uint32_t size) {
    const hash_kind kind = self->expected.kind;
    const uint64_t part_end = hasher_part_end(self, self->position);
    add(&self->part, kind, bytes, crc, size);
    self->position += size;
    if (!self->expected.part_size || self->position < part_end) return;
    uint8_t of_part[HASH_MAX_BYTES];
    finish(&self->part, kind, of_part);
    add(&self->whole, kind, of_part, 0, (uint32_t)hash_size(kind));
}

bool hasher_matches(hasher *self) {
    finish(self->expected.part_size ? &self->whole : &self->part, self->expected.kind, self->found);
    return memcmp(self->found, self->expected.bytes, hash_size(self->expected.kind)) == 0;
}
