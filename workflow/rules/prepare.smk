rule probe:
    """Record the hosts and the settings, and wait until a host is quiet."""
    output:
        f"{RUN}/run.json",
    log:
        f"{RUN}/logs/probe.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    params:
        step=STEP,
    shell:
        "{params.step:q} probe 2> {log:q}"


rule fetch:
    """Download a model, check its tensors, and fingerprint its jobs."""
    input:
        f"{RUN}/run.json",
    output:
        f"{RUN}/fetch/{{model}}.json",
    log:
        f"{RUN}/logs/fetch/{{model}}.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    threads: 1 - QUEUED
    resources:
        gpu_queue=QUEUED,
    params:
        step=QUEUED_STEP,
    shell:
        "{params.step:q} fetch {wildcards.model:q} 2> {log:q}"


rule compile:
    """Compile the kernels and compute the reference outputs, without holding a GPU."""
    input:
        fetched,
    output:
        touch(f"{RUN}/compile/{{host}}.done"),
    log:
        f"{RUN}/logs/compile/{{host}}.log",
    conda:
        "../envs/jobs.yaml"
    resources:
        **on_a_node(every_model, gpu=False),
    params:
        step=STEP,
    shell:
        "{params.step:q} compile {wildcards.host:q} 2> {log:q}"
