MECHANISMS = {
    "woken from another CPU": (-3.8, 1.4),
    "woken from another core": (-3.8, 1.4),
    "woken from another cache": (-3.8, 1.4),
    "woken from another NUMA node": (-3.8, 1.4),
    "its CPU idles": (-3.8, 1.4),
    "its core idles": (-3.8, 1.4),
    "its core idles and takes no interrupts": (-3.8, 1.4),
    "background interrupts on its CPU": (-2.5, 1.4),
    "background interrupts on its sibling": (-3.8, 1.4),
    "softirqs on its CPU wake other CPUs": (-3.8, 1.4),
    "softirqs on its sibling wake other CPUs": (-3.8, 1.4),
    "critical interrupts on its CPU": (-3.8, 1.4),
    "critical interrupts on its sibling": (-3.8, 1.4),
    "background load on its interrupt's CPU": (-3.8, 1.4),
    "background load on its interrupt's core": (-3.8, 1.4),
    "its interrupt's core idles": (-3.8, 1.4),
    "a background task on its CPU": (-3.8, 1.4),
    "background load on its CPU": (-3.8, 1.4),
    "a background task on its core": (-3.8, 1.4),
    "background load on its core": (-3.8, 1.4),
    "a background task on its cache": (-3.8, 1.4),
    "background load on its cache": (-3.8, 1.4),
    "a background task on its NUMA node": (-3.8, 1.4),
    "background load on its NUMA node": (-3.8, 1.4),
    "a background task on its sibling": (-3.8, 1.4),
    "background load on its sibling": (-3.8, 1.4),
    "background load evicts its core's cache": (-3.8, 1.4),
    "readers on their interrupt's CPU": (-3.8, 1.4),
    "readers off their interrupt's CPU": (-3.8, 1.4),
    "readers off their interrupt's core": (-3.8, 1.4),
    "readers off their interrupt's cache": (-3.8, 1.4),
    "readers off their interrupt's NUMA node": (-3.8, 1.4),
    "readers off its CPU": (-3.8, 1.4),
    "readers on a third CPU": (-3.8, 1.4),
    "readers scattered": (-3.8, 1.4),
    "readers on slow CPUs": (-3.8, 1.4),
    "critical tasks on its CPU": (-1.8, 1.4),
    "critical tasks on its slow CPU": (-3.8, 1.4),
    "critical tasks on its sibling": (-3.8, 1.4),
    "critical load on its CPU": (-0.5, 1.4),
    "a slow CPU": (-1.2, 1.4),
    "a cold cache on a slow CPU": (-3.8, 1.4),
    "its interrupt on a slow CPU": (-3.8, 1.4),
    "a CPU that is not isolated": (-1.5, 1.4),
    "unmanaged real-time load on its CPU": (-0.5, 1.4),
    "load on its CPU": (-3.8, 1.4),
    "a CPU nearly full": (-3, 1.4),
}


def belief(declared):
    import numpy as np
    from rtaffinity.search.costs import Belief

    mean, sd = np.array([*MECHANISMS.values(), (-0.5, 3.0)]).T
    common = np.append(np.full(len(MECHANISMS), 0.5), 0)
    return Belief(mean, np.linalg.cholesky(np.diag(sd**2) + np.outer(common, common)))
