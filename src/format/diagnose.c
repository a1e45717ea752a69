/* Explains what a file is when it is not a checkpoint, from its first KiB. */
#include <string.h>

#include "base/arithmetic.h"
#include "format/reader.h"

#define AGAIN "Download it again."
#define UNPACK "Unpack it first."
#define OTHER_RELEASE "Use the model's safetensors, GGUF or PyTorch release."
#define FETCH_LFS "Run `git lfs pull` in its repository, or download the model with `hf download`."

typedef struct signature {
    size_t offset, size;
    const char *bytes;
    const char *what, *advice;
} signature;

#define AT(offset, bytes) offset, sizeof(bytes) - 1, bytes

static const signature signatures[] = {
    {AT(0, "version https://git-lfs"), "a Git LFS pointer, not the file that it stands for", FETCH_LFS},
    {AT(0, "version https://hawser"), "a Git LFS pointer, not the file that it stands for", FETCH_LFS},
    {AT(0, "# xet version"), "a Xet pointer, not the file that it stands for",
     "Download the model with `hf download`."},
    {AT(0, "/annex/objects/"), "a git-annex pointer, not the file that it stands for", "Run `git annex get` on it."},
    {AT(0, "../../blobs/"), "a link from a hub cache that was copied as text",
     "Copy the model again, following links."},
    {AT(0, "XSym\n"), "a link that was copied as text", "Copy the model again, following links."},
    {AT(0, "\x00\x05\x16\x07"), "the AppleDouble companion of a file", "Use the file whose name lacks the \"._\"."},
    {AT(0, "\x1F\x8B\x08"), "a gzip archive", UNPACK},
    {AT(0, "\x28\xB5\x2F\xFD"), "a zstd archive", UNPACK},
    {AT(0, "\xFD"
           "7zXZ"),
     "an xz archive", UNPACK},
    {AT(0, "BZh"), "a bzip2 archive", UNPACK},
    {AT(0, "\x04\x22\x4D\x18"), "an LZ4 archive", UNPACK},
    {AT(0, "7z\xBC\xAF\x27\x1C"), "a 7-Zip archive", UNPACK},
    {AT(0, "Rar!"), "a RAR archive", UNPACK},
    {AT(257, "ustar"), "a tar archive", UNPACK},
    {AT(0, "lmgg"), "in the old GGML format, which came before GGUF", OTHER_RELEASE},
    {AT(0, "fmgg"), "in the old GGML format (GGMF), which came before GGUF", OTHER_RELEASE},
    {AT(0, "tjgg"), "in the old GGML format (GGJT), which came before GGUF", OTHER_RELEASE},
    {AT(0, "algg"), "a LoRA in the old GGML format, which came before GGUF", OTHER_RELEASE},
    {AT(0, "\x89HDF"), "an HDF5 file, as Keras writes", OTHER_RELEASE},
    {AT(0, "\x93NUMPY"), "a NumPy array (.npy)", "Read it with numpy.load."},
    {AT(4, "TFL3"), "a TensorFlow Lite model", OTHER_RELEASE},
    {AT(0, "PAR1"), "a Parquet table", "Name the model's weights instead."},
    {AT(0, "\x89PNG"), "a PNG image", "Name the model's weights instead."},
    {AT(0, "\xFF\xD8\xFF"), "a JPEG image", "Name the model's weights instead."},
    {AT(0, "\x7F"
           "ELF"),
     "a program", "Name the model's weights instead."},
    {AT(0, "MZqFpD"), "a llamafile: a program with a GGUF file inside", "Unzip it to get that file."},
};

static size_t examined(const file_start *start) {
    return smaller(start->size, MIN_FILE_START);
}

static bool is_zeros(const file_start *start) {
    for (size_t at = 0; at < examined(start); at++)
        if (start->bytes[at]) return false;
    return true;
}

/* The start of the file as a string, with zero bytes left out: that also makes UTF-16 readable. */
static void excerpt_of(const file_start *start, char excerpt[static MIN_FILE_START + 1]) {
    size_t length = 0;
    for (size_t at = 0; at < examined(start); at++) {
        const uint8_t byte = start->bytes[at];
        const bool leading = !length && (byte >= 0xBB || byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n');
        if (byte && !leading) excerpt[length++] = (char)byte;
    }
    excerpt[length] = '\0';
}

static bool mentions(const char *text, const char *word) {
    while (*text && !text_starts_with_any_case(text, word)) text++;
    return *text;
}

static bool is_text(const char *excerpt) {
    for (const char *at = excerpt; *at; at++)
        if ((uint8_t)*at < ' ' && !strchr("\t\r\n", *at)) return false;
    return *excerpt;
}

/* Never quotes the text: error responses can hold keys and signed URLs. */
static const char *denial_reason(const char *excerpt) {
    static const char *const phrases[] = {"not found",  "NoSuchKey",        "denied",  "unauthorized",      "forbidden",
                                          "restricted", "invalid username", "expired", "too many requests", "error"};
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        if (mentions(excerpt, phrases[i])) return phrases[i];
    return NULL;
}

static tl_status refuse(const file_start *start, const char *what, const char *advice, tl_error *error) {
    return FAIL(error, TL_ERROR_FORMAT, "%s is %s. %s", start->name, what, advice);
}

static tl_status diagnose_text(const file_start *start, const char *excerpt, tl_error *error) {
    static const char advice[] = "Check the URL and that you are logged in, then download it again.";
    if (mentions(excerpt, "<html") || mentions(excerpt, "<!doctype html"))
        return refuse(start, "an HTML web page, not a checkpoint",
                      "Download it again from the file's direct URL (/resolve/ on the hub, not /blob/), logged in "
                      "if the model is gated.",
                      error);
    if (mentions(excerpt, "oid sha256:")) return refuse(start, signatures[0].what, signatures[0].advice, error);

    if (*excerpt != '{' && (mentions(excerpt, "\"weight_map\"") || mentions(excerpt, "\"_class_name\"")))
        return refuse(start, "an index with other text, such as a comment, before its JSON", "Remove that text.",
                      error);

    const bool is_json = *excerpt == '{' || *excerpt == '[';
    const char *kind = is_json ? "JSON" : *excerpt == '<' ? "XML" : "text", *refusal = denial_reason(excerpt);
    if (refusal && start->file_size < 4 * KIB)
        return FAIL(error, TL_ERROR_FORMAT, "%s is a server's error message in %s (\"%s\"), not a checkpoint. %s",
                    start->name, kind, refusal, advice);
    return FAIL(error, TL_ERROR_FORMAT,
                "%s is %s%s, not a checkpoint. Name the model's folder or its weights; if this should be them, "
                "download it again.",
                start->name, kind, is_json ? " without a \"weight_map\"" : "");
}

/* Protocols 0 and 1 have no magic number: they open a table or a list, or name a class. */
static bool is_pickle(const file_start *start, const char *excerpt) {
    if (start->bytes[0] == 0x80) return start->bytes[1] >= 2 && start->bytes[1] <= 5;
    const char *line_end = strchr(excerpt, '\n');
    const bool names_a_class = *excerpt == 'c' && line_end && (strstr(line_end, "\np0\n") || strstr(line_end, "\nq("));
    return names_a_class || text_starts_with(excerpt, "(dp0\n") || text_starts_with(excerpt, "(lp0\n") ||
           !memcmp(start->bytes, "}q\0", 3);
}

static tl_status diagnose_zip(const file_start *start, const char *excerpt, tl_error *error) {
    if (mentions(excerpt, ".npy")) return refuse(start, "a zip archive of NumPy arrays (.npz)", OTHER_RELEASE, error);
    return refuse(start, "a zip archive", UNPACK, error);
}

/* Formats with no magic number, and safetensors files whose start is harmed. */
static tl_status diagnose_binary(const file_start *start, const char *excerpt, tl_error *error) {
    const uint8_t *bytes = start->bytes;
    uint64_t length;
    memcpy(&length, bytes, sizeof length);
    if (mentions(excerpt, "\"data_offsets\"") || mentions(excerpt, "\"__metadata__\"") ||
        (length && length <= MAX_SAFETENSORS_HEADER_BYTES && length < start->file_size))
        return DAMAGED(error, start->name, "it starts like safetensors, but no header follows its header's length");
    if (bytes[0] == 0x08 && bytes[1] < 0x20 && (bytes[2] == 0x12 || bytes[2] == 0x3A))
        return refuse(start, "an ONNX model", OTHER_RELEASE, error);
    if ((bytes[0] & 0xF0) == 0x80 && (bytes[1] & 0xE0) == 0xA0 && bytes[2] >= 'A' && bytes[2] <= 'z')
        return refuse(start, "a MessagePack file, as Flax writes", OTHER_RELEASE, error);
    if (bytes[8] == '{')
        return OVER_LIMIT(error, start->name, MAX_SAFETENSORS_HEADER_BYTES, "bytes in a safetensors header");
    return refuse(start, "not safetensors, GGUF or a PyTorch checkpoint: it starts with no header",
                  "If it is a later part of a split file, join the parts; otherwise download it again.", error);
}

tl_status diagnose(const file_start *start, tl_error *error) {
    if (!start->file_size)
        return refuse(start, "empty, as a download that failed or has not begun leaves it", AGAIN, error);
    if (is_zeros(start))
        return refuse(start,
                      "filled with zeros where its header should be: a download reserved the space and did not finish",
                      AGAIN, error);
    for (const signature *next = signatures; next < signatures + COUNT_OF(signatures); next++)
        if (start->size >= next->offset + next->size &&
            memcmp(start->bytes + next->offset, next->bytes, next->size) == 0)
            return refuse(start, next->what, next->advice, error);

    char excerpt[MIN_FILE_START + 1];
    excerpt_of(start, excerpt);
    if (text_starts_with(excerpt, "PK\x03\x04")) return diagnose_zip(start, excerpt, error);
    if (start->size <= sizeof(uint64_t))
        return FAIL(error, TL_ERROR_FORMAT, "%s is cut short: its %zu bytes cannot hold a header. " AGAIN, start->name,
                    start->size);
    const bool starts_with_length = !memcmp(start->bytes + 4, "\0\0\0", 4);
    if (is_pickle(start, excerpt) && !mentions(excerpt, "\"data_offsets\""))
        return refuse(start, "a Python pickle, but not as torch.save writes one with protocol 2 to 5",
                      "If you trust it, load it with Python, and save its tensors with torch.save.", error);
    if (is_text(excerpt) && !starts_with_length && !mentions(excerpt, "\"data_offsets\""))
        return diagnose_text(start, excerpt, error);
    return diagnose_binary(start, excerpt, error);
}
