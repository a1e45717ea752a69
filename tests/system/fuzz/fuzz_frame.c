/* Lossless frames. Each instruction set must give the same verdict and the same bytes. */
#include "harness.h"

#include "codec/lossless.h"

/* The range, for the caller to free; or NULL if the frame is damaged. */
static uint8_t *decode(codec_job job) {
    uint8_t *reference = job.decoded = malloc(job.size);
    const bool sound = lossless_decode_with(&lossless_plain, &job);
    for (const lossless_loops *const *loops = lossless_instruction_sets; *loops != &lossless_plain; loops++) {
        if (!(*loops)->usable()) continue;
        job.decoded = malloc(job.size);
        assert(lossless_decode_with(*loops, &job) == sound);
        assert(!sound || memcmp(job.decoded, reference, job.size) == 0);
        free(job.decoded);
    }
    if (sound) return reference;
    free(reference);
    return NULL;
}

/* A range, then a frame without its checksum, which is made right so that the rest is reached. */
static void check_decoding(const input *given) {
    uint16_t range[2];
    if (given->size < sizeof range + 8) return;
    memcpy(range, given->bytes, sizeof range);
    const uint32_t size = (uint32_t)(given->size - sizeof range);
    codec_job job = {.stored_size = frame_padded(8 + size)};
    frame_header *header = calloc(job.stored_size, 1);
    job.stored = (uint8_t *)header;
    memcpy(job.stored + 8, given->bytes + sizeof range, size);
    header->checksum = lossless_plain.checksum(job.stored, 1, job.stored_size / 8, job.seed);
    job.frame_size = header->size;
    job.skip = frame_min(range[0], job.frame_size);
    job.size = frame_min(range[1], job.frame_size - job.skip);
    free(decode(job));
    free(header);
}

/* A dtype, a length in hundreds, then bytes that repeat to fill it. */
static void check_round_trip(const input *given) {
    if (given->size < 3) return;
    const uint32_t period = (uint32_t)given->size - 2, size = period + 100U * given->bytes[1];
    codec_job job = {.frame_size = size, .size = size, .dtype = given->bytes[0], .decoded = malloc(size)};
    for (uint32_t i = 0; i < size; i++) job.decoded[i] = given->bytes[2 + i % period];
    job.stored = malloc(job.stored_size = lossless_codec.bound(size));
    job.stored_size = lossless_codec.encode(&job);
    uint8_t *decoded = decode(job);
    assert(size > LOSSLESS_FRAME_BYTES || (decoded && memcmp(decoded, job.decoded, size) == 0));
    free(decoded);
    free(job.decoded);
    free(job.stored);
}

const fuzz_case fuzz_cases[] = {{'d', check_decoding}, {'e', check_round_trip}, {0}};
