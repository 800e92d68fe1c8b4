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
} Call;

typedef struct Exports {
    void *StdErr;
    void (*Addfunc)(const char *, double (*)(Call *), int, int, void *, struct Exports *);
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

void funcadd_ASL(Exports *exports) {
    exports->Addfunc("rate", rate, 1, 3, 0, exports);
    exports->Addfunc("logarithm", logarithm, 0, 1, 0, exports);
}
