/* Sizes as people type and read them. */
#include <math.h>
#include <string.h>

#include "base/text.h"

/* The bytes in a unit such as "GiB", or 0. */
static double unit_bytes(const char *unit, size_t length) {
    static const char letters[] = "kmgtp";
    char word[8];
    if (length >= sizeof word) return 0;
    text_print(word, sizeof word, "%.*s", (int)length, unit);
    if (!length || text_equal_any_case(word, "b") || text_equal_any_case(word, "bytes")) return 1;

    const char *letter = strchr(letters, word[0] | 0x20), *rest = word + 1;
    if (!letter) return 0;
    const double power = (double)(letter - letters + 1);
    if (text_equal_any_case(rest, "b")) return pow(1000, power);
    return !*rest || text_equal_any_case(rest, "i") || text_equal_any_case(rest, "ib") ? pow(1024, power) : 0;
}

tl_status tl_size_parse(const char *text, uint64_t *bytes, tl_error *error) {
    static const char blank[] = " \t\r\n";
    double number = 0, scale = 0;
    const char *unit = text_read_decimal(text + strspn(text, blank), &number);
    if (unit) {
        unit += strspn(unit, blank);
        const size_t length = strcspn(unit, blank);
        if (!unit[length + strspn(unit + length, blank)]) scale = unit_bytes(unit, length);
    }
    if (scale == 0 || (scale == 1 && number != floor(number)))
        return FAIL(error, TL_ERROR_ARGUMENT, "\"%s\" is not a size: write it like 4096, 512MiB, 8 GB or 0.5T", text);
    if (!(number * scale < 0x1p63)) return FAIL(error, TL_ERROR_ARGUMENT, "the size \"%s\" is too large", text);
    *bytes = (uint64_t)round(number * scale);
    return TL_OK;
}

tl_size_text tl_size_format(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 999.5; unit++) value /= 1000;

    /* Digits by hand, since printf's decimal point follows the host program's locale. */
    const int decimals = unit == 0 || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    const long scale = lround(pow(10, decimals)), digits = lround(value * (double)scale);
    tl_size_text out;
    if (decimals)
        text_print(out.text, sizeof out.text, "%ld.%0*ld %s", digits / scale, decimals, digits % scale, units[unit]);
    else
        text_print(out.text, sizeof out.text, "%ld %s", digits, units[unit]);
    return out;
}
