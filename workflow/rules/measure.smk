rule measure:
    """Check and time one backend's candidates, in a fresh process that is alone on its device."""
    input:
        compiled,
    output:
        f"{RUN}/measure/{{host}}/{{model}}/{{backend}}/b{{batch}}-{{math}}.json",
    log:
        f"{RUN}/logs/measure/{{host}}/{{model}}/{{backend}}/b{{batch}}-{{math}}.log",
    conda:
        "../envs/jobs.yaml"
    threads: 1 - QUEUED
    resources:
        **on_a_node(its_job()),
        gpu_queue=QUEUED,
    params:
        step=QUEUED_STEP,
        job=its_key(),
    shell:
        "{params.step:q} measure {params.job:q} 2> {log:q}"


rule ceilings:
    """Measure the host's bandwidth and arithmetic rates."""
    input:
        f"{RUN}/run.json",
        compiled,
        # A card would otherwise be idle while the finalists are chosen.
        done("measure") if QUEUED else [],
    output:
        touch(f"{RUN}/ceilings/{{host}}.done"),
    log:
        f"{RUN}/logs/ceilings/{{host}}.log",
    conda:
        "../envs/jobs.yaml"
    threads: 1 - QUEUED
    resources:
        **on_a_node(),
        gpu_queue=QUEUED,
    params:
        step=QUEUED_STEP,
    shell:
        "{params.step:q} ceilings {wildcards.host:q} 2> {log:q}"
