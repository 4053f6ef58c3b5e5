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

INLINE Floats exponential_less_one(Floats x) {
    Words n;
    Floats fraction = reduced_expm1(clamp_keeping_nan(x, -20, 20), &n);
    Floats near = multiply_add(fraction, power_of_two(n), power_of_two(n) - 1);
    return choose(x == 0, x, choose(x > 20, exponential(x), near));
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

/* A polynomial of degree 5 around each quarter from 0 to 3.75, the highest power's coefficients
 * first. They are least-squares fits of the relative error at Chebyshev nodes. */
static const float ERF_PIECES[6][16] = {
    {0.117998116f, 0.0812112242f, 0.00883950293f, -0.0522809699f, -0.0689676926f, -0.0470671393f,
     -0.0149833849f, 0.00648412108f, 0.0130087025f, 0.0106416205f, 0.00613053516f, 0.00277346396f,
     0.00102719711f, 0.00031846948f, 8.3722065e-05f, 0.000139643977f},
    {-0.00168547314f, 0.12607801f, 0.182086229f, 0.150353149f, 0.0691079572f, -0.00553816697f,
     -0.0439587124f, -0.0477096625f, -0.0341450498f, -0.0189027134f, -0.00905699003f,
     -0.00317274476f, -0.00135978113f, -0.000144974736f, 0.000295507314f, -5.59683685e-05f},
    {-0.37595737f, -0.309198827f, -0.14649196f, 0.026776528f, 0.138369784f, 0.167534754f,
     0.138752818f, 0.0901580676f, 0.0482234545f, 0.0217246544f, 0.00835000444f, 0.00276025082f,
     0.000789017708f, 0.000195773056f, 4.22828671e-05f, 7.14699081e-06f},
    {-6.09942117e-06f, -0.264998794f, -0.439387858f, -0.482200384f, -0.415104538f, -0.295656741f,
     -0.178401753f, -0.092361033f, -0.0413396731f, -0.0160746723f, -0.00543811731f, -0.0016144613f,
     -0.000411836489f, -9.77147065e-05f, -2.60173183e-05f, -2.28433987e-06f},
    {1.12837923f, 1.06001425f, 0.87878269f, 0.642931104f, 0.415107489f, 0.236521125f, 0.118930288f,
     0.0527749956f, 0.0206669848f, 0.00714231888f, 0.00217828434f, 0.000586277514f, 0.000139253214f,
     2.91890974e-05f, 5.39945177e-06f, 8.72658745e-07f},
    {0.0f, 0.276326388f, 0.520499885f, 0.711155653f, 0.842700779f, 0.92290014f, 0.966105163f,
     0.986671686f, 0.995322287f, 0.998537302f, 0.999593019f, 0.999899387f, 0.999977887f,
     0.999995708f, 0.999999285f, 0.999999881f},
};

INLINE Floats error_function(Floats x) {
    Floats size = at_most(splat(4), magnitude(x));
    Floats shifted = at_most(size, splat(3.75f)) + 0x1p21f; /* its low bits count the quarters */
    Floats offset = size - (shifted - 0x1p21f), total = pick_of_16(ERF_PIECES[0], (Words)shifted);
    UNROLLED for (int i = 1; i < 6; i++)
        total = multiply_add(total, offset, pick_of_16(ERF_PIECES[i], (Words)shifted));
    return (Floats)((Ints)total | ((Ints)x & INT32_MIN));
}

/* For an angle beyond 2^12, from which MinGW's sine cannot take the whole turns. */
static float far_sine(float x, bool cosine) {
    static const uint32_t one_over_two_pi[] = {0,          0x28be60db, 0x9391054a, 0x7f09d5f4,
                                               0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
    uint32_t bits = ((Words)splat(x))[0], place = (bits >> 23 & 255) - 118;
    uint64_t mantissa = (bits & 0x7fffff) | 0x800000, parts[3];
    for (int i = 0; i < 3; i++) { /* the digits before these give whole turns */
        const uint32_t *digits = one_over_two_pi + place / 32 + i;
        parts[i] = (((uint64_t)digits[0] << 32 | digits[1]) << place % 32 >> 32) * mantissa;
    }
    const uint64_t quarter = (uint64_t)1 << 62;
    uint64_t turn = (parts[0] << 32) + parts[1] + (parts[2] >> 32);
    turn = (x < 0 ? -turn : turn) + cosine * quarter;
    double near = sin((double)(int64_t)(turn << 1) * 0x1.921fb54442d18p-63);
    return (float)((turn + quarter) >> 63 ? -near : near) + (x - x); /* infinity gives NaN */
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
            if (far[lane]) result[lane] = far_sine(x[lane], cosine);
    return result;
}

/* Ties go away from zero. The addend is just below a half, so that no smaller fraction rounds up.
 */
INLINE Floats round_away(Floats x) {
    Floats lifted = magnitude(x) + 0x1.fffffep-2f, nearest = round_even(lifted);
    Floats whole = choose(nearest > lifted, nearest - 1, nearest);
    return (Floats)((Ints)whole | ((Ints)x & INT32_MIN));
}
