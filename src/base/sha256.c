#include "base/sha256.h"

#include <string.h>

enum { BLOCK = 64 };

static const uint32_t INITIAL[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                    0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};

static const uint32_t ROUND[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotated(uint32_t word, unsigned bits) {
    return word >> bits | word << (32 - bits);
}

static void absorb(uint32_t state[8], const uint8_t block[BLOCK]) {
    uint32_t w[64] = {0}, v[8];
    for (size_t i = 0; i < BLOCK; i++) w[i / 4] = w[i / 4] << 8 | block[i];
    for (size_t i = 16; i < 64; i++) {
        const uint32_t early = w[i - 15], late = w[i - 2];
        w[i] = w[i - 16] + (rotated(early, 7) ^ rotated(early, 18) ^ early >> 3) + w[i - 7] +
               (rotated(late, 17) ^ rotated(late, 19) ^ late >> 10);
    }

    memcpy(v, state, sizeof v);
    for (size_t i = 0; i < 64; i++) {
        const uint32_t a = v[0], e = v[4];
        const uint32_t choice = (e & v[5]) ^ (~e & v[6]), majority = (a & v[1]) ^ (a & v[2]) ^ (v[1] & v[2]);
        const uint32_t sum = v[7] + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + choice + ROUND[i] + w[i];
        memmove(v + 1, v, 7 * sizeof *v);
        v[4] += sum;
        v[0] = sum + (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + majority;
    }
    for (size_t i = 0; i < 8; i++) state[i] += v[i];
}

/* The digest of one block, if `lead` is not NULL, followed by `bytes`. */
static sha256_digest digest_of(const uint8_t *lead, const uint8_t *bytes, size_t size) {
    const uint64_t bits = 8 * ((uint64_t)size + (lead ? BLOCK : 0));
    uint32_t state[8];
    memcpy(state, INITIAL, sizeof state);
    if (lead) absorb(state, lead);
    for (; size >= BLOCK; size -= BLOCK, bytes += BLOCK) absorb(state, bytes);

    uint8_t tail[2 * BLOCK] = {0};
    const size_t end = size + 1 + sizeof bits <= BLOCK ? BLOCK : 2 * BLOCK;
    memcpy(tail, bytes, size);
    tail[size] = 0x80;
    for (size_t i = 0; i < sizeof bits; i++) tail[end - 1 - i] = (uint8_t)(bits >> 8 * i);
    for (size_t at = 0; at < end; at += BLOCK) absorb(state, tail + at);

    sha256_digest digest;
    for (size_t i = 0; i < sizeof digest.bytes; i++) digest.bytes[i] = (uint8_t)(state[i / 4] >> (24 - i % 4 * 8));
    return digest;
}

sha256_digest sha256(const void *bytes, size_t size) {
    return digest_of(NULL, bytes, size);
}

sha256_digest sha256_hmac(const void *key, size_t key_size, const char *message) {
    if (key_size > BLOCK) {
        const sha256_digest shorter = sha256(key, key_size);
        return sha256_hmac(shorter.bytes, sizeof shorter.bytes, message);
    }
    uint8_t pad[BLOCK] = {0};
    memcpy(pad, key, key_size);
    for (size_t i = 0; i < BLOCK; i++) pad[i] ^= 0x36;
    const sha256_digest inner = digest_of(pad, (const uint8_t *)message, strlen(message));
    for (size_t i = 0; i < BLOCK; i++) pad[i] ^= 0x36 ^ 0x5c;
    return digest_of(pad, inner.bytes, sizeof inner.bytes);
}

sha256_text sha256_hex(sha256_digest digest) {
    sha256_text hex = {""};
    for (size_t i = 0; i < 2 * sizeof digest.bytes; i++)
        hex.text[i] = "0123456789abcdef"[i % 2 ? digest.bytes[i / 2] & 15 : digest.bytes[i / 2] >> 4];
    return hex;
}
