"""Printing ratios beside their targets."""


def report(targets):
    """Each target is a name, a ratio, ">=" or "<=", and a bound. Returns whether all are met."""
    verdicts = []
    for name, ratio, sign, bound in targets:
        verdicts.append(ratio >= bound if sign == ">=" else ratio <= bound)
        print(f"{name:60}{ratio:8.2f}  (target {sign} {bound})  {'ok' if verdicts[-1] else 'MISSED'}")
    return all(verdicts)


def peak_mib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
