/* Transcendental functions, within a few units in the last place. NaN gives NaN. */

#define POLYNOMIAL(x, ...)                      \
    polynomial(x, (const float[]){__VA_ARGS__}, \
               sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

/* The highest power's coefficient comes first. */
INLINE Floats polynomial(Floats x, const float *coefficients, int count) {
    Floats total = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++)
        total = multiply_add(total, x, splat(coefficients[i]));
    return total;
}

INLINE Floats clamp_keeping_nan(Floats x, float low, float high) {
    return at_most(splat(high), at_least(splat(low), x));
}

/* Splits x into n ln 2 + r, and gives exp(r) - 1 by its Taylor series. */
INLINE Floats reduced_expm1(Floats x, Words *n) {
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
    Floats whole = shifted - 0x1.8p23f;
    *n = (Words)shifted - (Words)splat(0x1.8p23f);
    Floats r = multiply_add(whole, splat(-0.693359375f), x); /* ln 2 in two parts */
    r = multiply_add(whole, splat(2.12194440e-4f), r);
    Floats tail = POLYNOMIAL(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f);
    return multiply_add(r * r, tail, r);
}

INLINE Floats power_of_two(Words n) { return (Floats)((n + 127) << 23); }

INLINE Floats exponential(Floats x) {
    Words n;
    Ints vanishes = x < -104; /* as masked scores do, which must not pay for subnormal numbers */
    Floats fraction = reduced_expm1((Floats)((Ints)at_most(splat(89), x) & ~vanishes), &n);
    Words half = (Words)((Ints)n >> 1); /* 2^n itself may be out of range */
    return (Floats)((Ints)((fraction + 1) * power_of_two(half) * power_of_two(n - half)) &
                    ~vanishes);
}

/* For terms of a sum that is at least 1. Those below 3e-38 become 0, never slow subnormals. */
INLINE Floats flushed_exponential(Floats x) {
    Words n;
    Floats fraction = reduced_expm1(clamp_keeping_nan(x, -86.5f, 89), &n);
    Floats result = multiply_add(fraction, splat(2), splat(2)) * power_of_two(n - 1);
    return (Floats)((Ints)result & ~(x < -86.5f));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + flushed_exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
    Words n;
    Floats fraction = reduced_expm1(2 * at_most(splat(10), magnitude(x)), &n);
    Floats expm1 = multiply_add(fraction, power_of_two(n), power_of_two(n) - 1);
    Ints large = expm1 > 2; /* there, the distance from 1 is the more accurate quotient */
    Floats quotient = choose(large, splat(2), expm1) / (expm1 + 2);
    return (Floats)((Ints)choose(large, 1 - quotient, quotient) | ((Ints)x & INT32_MIN));
}

/* The formula of primitives/special.py, with the 1 of the last coefficient added last. */
INLINE Floats error_function(Floats x) {
    Floats factor =
        POLYNOMIAL(x * x, 5.42098532e-09f, 2.75910757e-08f, -4.79473717e-06f, 8.45971164e-05f,
                   -6.14839267e-04f, -1.95287276e-04f, 0.102769864f, 0.12837925f);
    return hyperbolic_tangent(multiply_add(x, factor, x));
}

INLINE Floats sine(Floats x, bool cosine) {
    Floats shifted = multiply_add(x, splat(0.318309886f), splat(cosine ? 0.5f : 0)) + 0x1.8p23f;
    Floats turns = (shifted - 0x1.8p23f) - (cosine ? 0.5f : 0);
    Floats r = multiply_add(turns, splat(-3.140625f), x); /* pi in three parts */
    r = multiply_add(turns, splat(-9.67502593994140625e-4f), r);
    r = multiply_add(turns, splat(-1.509957990978376e-7f), r);
    Floats tail = POLYNOMIAL(r * r, 1 / 6227020800.f, -1 / 39916800.f, 1 / 362880.f, -1 / 5040.f,
                             1 / 120.f, -1 / 6.f);
    Floats result = (Floats)((Words)multiply_add(r * r * r, tail, r) ^ ((Words)shifted << 31));
    Ints far = magnitude(x) > 4096; /* there the multiples of pi above are rounded */
    if (any(far))
        for (int lane = 0; lane < LANES; lane++)
            if (far[lane]) result[lane] = cosine ? cosf(x[lane]) : sinf(x[lane]);
    return result;
}
