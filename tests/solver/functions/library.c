/* External functions in AMPL's calling convention. The two records are the leading fields of its own. */
#include <math.h>
#include <string.h>

typedef struct {
    int n, nr, *at;
    double *ra;
    const char **sa;
    double *derivs, *hes;
    char *dig;
    void *funcinfo, *exports, *f, *tva;
    const char *Errmsg;
    void *TMI;
} Call;

typedef struct Exports {
    void *StdErr;
    void (*Addfunc)(const char *, double (*)(Call *), int, int, void *, struct Exports *);
    long ASLdate;
    void *FprintF, *PrintF;
    int (*SprintF)(char *, const char *, ...);
    void *others[7];
    void *(*Tempmem)(void *, size_t);
} Exports;

/* rate(order, k, c) is k c^2 for "second" and k c^3 for anything else. */
static double rate(Call *call) {
    double k = call->ra[0], c = call->ra[1], n = strcmp(call->sa[0], "second") ? 3 : 2;
    if (call->derivs) {
        call->derivs[0] = pow(c, n);
        call->derivs[1] = n * k * pow(c, n - 1);
    }
    if (call->hes) {
        call->hes[0] = 0;
        call->hes[1] = n * pow(c, n - 1);
        call->hes[2] = n * (n - 1) * k * pow(c, n - 2);
    }
    return k * pow(c, n);
}

/* The logarithm, with no second derivative, and an error message outside its domain. */
static double logarithm(Call *call) {
    if (call->ra[0] <= 0) {
        call->Errmsg = "not positive";
        return 0;
    }
    if (call->derivs) call->derivs[0] = 1 / call->ra[0];
    return log(call->ra[0]);
}

/* A root whose degree was registered with it. It writes its error message with AMPL's services. */
static double degrees[] = {2, 4};
static double root(Call *call) {
    double x = call->ra[0], power = 1 / *(double *)call->funcinfo;
    Exports *exports = call->exports;
    if (x <= 0) {
        char *message = exports->Tempmem(call->TMI, 64);
        exports->SprintF(message, "no root of %g", x);
        call->Errmsg = message;
        return 0;
    }
    if (call->derivs) call->derivs[0] = power * pow(x, power - 1);
    if (call->hes) call->hes[0] = power * (power - 1) * pow(x, power - 2);
    return pow(x, power);
}

void funcadd_ASL(Exports *exports) {
    exports->Addfunc("rate", rate, 1, 3, 0, exports);
    exports->Addfunc("logarithm", logarithm, 0, 1, 0, exports);
    exports->Addfunc("second_root", root, 0, 1, degrees, exports);
    exports->Addfunc("fourth_root", root, 0, 1, degrees + 1, exports);
}
