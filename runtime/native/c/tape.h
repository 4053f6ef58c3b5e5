/* Part of module.c: stores the calls that a step has been bound to, and replays those of many steps
 * without Python. See runtime/tapes/linking.py, which works out where each buffer lies. */

enum { NANOSECONDS_BETWEEN_SIGNALS = 20000000 };

/* A step's code is each of its calls, followed by those of the call's operands that are present. */
typedef struct {
    int64_t place, buffer; /* the step's own number for it, or -1 for a constant */
    Tensor tensor;         /* in a buffer, its `data` is an offset */
} Argument;

/* A constant, or a `View` of native/views.py: (buffer or constant, offset, dtype, shape, strides).
 */
static bool read_argument(PyObject *given, Argument *argument) {
    bool is_view = PyTuple_Check(given);
    PyObject *base = is_view ? PyTuple_GetItem(given, 0) : given;
    Tensor *t = &argument->tensor;
    *t = (Tensor){.writable = true};
    argument->buffer = PyLong_Check(base) ? PyLong_AsLongLong(base) : -1;
    if (argument->buffer < 0) {
        Py_buffer view;
        if (PyObject_GetBuffer(base, &view, PyBUF_STRIDES)) return false;
        if (is_view) t->data = view.buf;
        else if (!describe(&view, t)) PyErr_Format(PyExc_ValueError, "no kernel takes this array");
        t->writable = false;
        PyBuffer_Release(&view);
    }
    if (!is_view) return !PyErr_Occurred();
    PyObject *shape = PyTuple_GetItem(given, 3), *strides = PyTuple_GetItem(given, 4);
    PyObject *itemsize = PyObject_GetAttrString(PyTuple_GetItem(given, 2), "itemsize");
    if (!itemsize) return false;
    t->itemsize = PyLong_AsLongLong(itemsize);
    Py_DECREF(itemsize);
    t->data =
        (char *)((uintptr_t)t->data + (uintptr_t)PyLong_AsLongLong(PyTuple_GetItem(given, 1)));
    if ((t->rank = PyTuple_Size(shape)) > MAX_RANK)
        return PyErr_Format(PyExc_ValueError, "too many axes");
    for (int axis = 0; axis < t->rank; axis++) {
        t->shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        t->strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis));
    }
    tidy(t);
    return !PyErr_Occurred();
}

/* (kernel, operands): the code of one call. The caller keeps its constants alive. */
static PyObject *encode(PyObject *module, PyObject *arguments) {
    PyObject *kernel, *operands;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyCFunction_Type, &kernel, &PyTuple_Type, &operands))
        return NULL;
    if (PyTuple_Size(operands) > MAX_OPERANDS)
        return PyErr_Format(PyExc_ValueError, "too many operands");
    struct {
        Call call;
        Argument arguments[MAX_OPERANDS];
    } code;
    code.call = call_of(PyCFunction_GetSelf(kernel));
    for (Py_ssize_t place = 0; place < PyTuple_Size(operands); place++) {
        PyObject *given = PyTuple_GetItem(operands, place);
        if (given == Py_None) continue;
        code.arguments[code.call.count].place = place;
        if (!read_argument(given, &code.arguments[code.call.count++])) return NULL;
    }
    return PyBytes_FromStringAndSize((char *)&code,
                                     (char *)&code.arguments[code.call.count] - (char *)&code);
}

/* Where one of a step's buffers lies: in which of a replay's arrays, how far in, and how many bytes
 * further with each round. */
typedef struct {
    int64_t array, offset, advance;
} Place;

typedef struct {
    const char *code, *end;
    const Place *places;
} Step;

static bool run_step(Step step, Tensor *operands, const Py_buffer *views, int64_t round) {
    while (step.code < step.end) {
        const Call *call = (const Call *)step.code;
        const Argument *first = (const Argument *)(call + 1), *end = first + call->count;
        for (const Argument *each = first; each < end; each++) {
            Tensor *t = memcpy(&operands[each->place], &each->tensor, sizeof *t);
            if (each->buffer < 0) continue;
            Place place = step.places[each->buffer];
            t->data = (char *)views[place.array].buf +
                      (place.offset + place.advance * round + (intptr_t)t->data);
        }
        if (run_kernel(call->kernel, operands, (int)call->threads)) return false;
        for (const Argument *each = first; each < end; each++) operands[each->place].data = NULL;
        step.code = (const char *)end;
    }
    return true;
}

/* How many steps were done, over all rounds, before a kernel declined or a signal came. */
static int64_t run_steps(const Step *steps, int64_t count, const Py_buffer *views, int64_t rounds) {
    Tensor operands[MAX_OPERANDS];
    for (int i = 0; i < MAX_OPERANDS; i++) operands[i].data = NULL;
    int64_t done = 0, due = nanoseconds() + NANOSECONDS_BETWEEN_SIGNALS;
    PyThreadState *state = PyEval_SaveThread();
    while (done < count * rounds && run_step(steps[done % count], operands, views, done / count)) {
        if (++done % 4 || nanoseconds() < due) continue;
        PyEval_RestoreThread(state);
        if (PyErr_CheckSignals()) return done;
        state = PyEval_SaveThread();
        due = nanoseconds() + NANOSECONDS_BETWEEN_SIGNALS;
    }
    PyEval_RestoreThread(state);
    return done;
}

/* (codes, places, arrays, rounds), with the first two as a tuple of bytes for each step. The caller
 * vouches that the arrays are laid out as the steps were bound. */
static PyObject *replay(PyObject *module, PyObject *arguments) {
    PyObject *codes, *places, *arrays;
    long long rounds, done = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!O!L", &PyTuple_Type, &codes, &PyTuple_Type, &places,
                          &PyList_Type, &arrays, &rounds))
        return NULL;
    Py_ssize_t count = PyTuple_Size(codes), given = PyList_Size(arrays), held = 0;
    Step *steps = PyMem_New(Step, count + 1);
    Py_buffer *views = PyMem_New(Py_buffer, given + 1);
    if (!steps || !views) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyObject *code = PyTuple_GetItem(codes, i), *own = PyTuple_GetItem(places, i);
        if (!own || !(steps[i].code = PyBytes_AsString(code))) break;
        steps[i].end = steps[i].code + PyBytes_Size(code);
        steps[i].places = (const Place *)PyBytes_AsString(own);
    }
    while (held < given && !PyErr_Occurred())
        held += !PyObject_GetBuffer(PyList_GetItem(arrays, held), &views[held], PyBUF_STRIDES);
    if (!PyErr_Occurred()) done = run_steps(steps, count, views, rounds);
    while (held) PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    PyMem_Free(steps);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(done);
}
