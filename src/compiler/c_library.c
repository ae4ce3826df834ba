/* The functions and macros that the C library's standard headers declare in the GNU dialect. */
#include "model.h"

/* Each also with the suffixes f and l. */
static const char *const MATH =
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh drem erf erfc exp exp10 exp2 expm1 "
    "fabs fdim "
    "finite floor fma fmax fmin fmod frexp gamma hypot ilogb isinf isnan j0 j1 jn ldexp lgamma llrint "
    "llround log "
    "log10 log1p log2 logb lrint lround modf nan nearbyint nextafter nexttoward pow remainder remquo rint "
    "round "
    "roundeven scalb scalbln scalbn signbit significand sin sincos sinh sqrt tan tanh tgamma trunc y0 y1 yn "
    "cabs cacos cacosh carg casin casinh catan catanh ccos ccosh cexp cimag clog conj cpow cproj creal csin "
    "csinh "
    "csqrt ctan ctanh";
static const char *const OTHERS =
    "fpclassify isfinite isgreater isgreaterequal isless islessequal islessgreater isnormal isunordered "
    "complex "
    "abort abs aligned_alloc alloca atexit atof atoi atol atoll bsearch calloc div exit free getenv labs "
    "ldiv llabs "
    "lldiv malloc qsort rand random realloc select setenv srand strtod strtof strtol strtoll strtoul system "
    "bcmp bcopy bzero ffs index memchr memcmp memcpy memmove memset rindex strcat strchr strcmp strcpy "
    "strdup "
    "strerror strlen strncat strncmp strncpy strrchr strstr strtok "
    "fclose fflush fgets fopen fprintf fputs fread fscanf fseek fwrite getc getchar getline perror printf "
    "putc "
    "putchar puts remove rename rewind scanf snprintf sprintf sscanf tmpfile "
    "isalnum isalpha isascii isdigit islower isprint isspace isupper tolower toupper "
    "assert clock longjmp raise setjmp signal time va_arg va_copy va_end va_start";

bool in_c_library(const char *name) {
    const int length = (int)strlen(name);
    char stem[16];
    if (length == 0 || length >= (int)sizeof stem) return false;
    (void)snprintf(stem, sizeof stem, "%.*s", length - (strchr("fl", name[length - 1]) != NULL), name);
    return is_among(name, MATH) || is_among(stem, MATH) || is_among(name, OTHERS);
}
