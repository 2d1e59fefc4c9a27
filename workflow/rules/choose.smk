rule aggregate:
    """Gather the current row of every candidate."""
    input:
        compiled,
        done("measure"),
    output:
        f"{RUN}/aggregate/{{host}}.parquet",
    log:
        f"{RUN}/logs/aggregate/{{host}}.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    params:
        step=STEP,
    shell:
        "{params.step:q} aggregate {wildcards.host:q} 2> {log:q}"


rule select:
    """Name each boundary's finalists across backends."""
    input:
        f"{RUN}/aggregate/{{host}}.parquet",
    output:
        f"{RUN}/select/{{host}}.json",
    log:
        f"{RUN}/logs/select/{{host}}.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    params:
        step=STEP,
    shell:
        "{params.step:q} select {wildcards.host:q} 2> {log:q}"


rule confirm:
    """Time the finalists side by side, then check and time the whole model beside the default."""
    input:
        f"{RUN}/select/{{host}}.json",
    output:
        f"{RUN}/confirm/{{host}}/{{model}}/plan/b{{batch}}-{{math}}.json",
    log:
        f"{RUN}/logs/confirm/{{host}}/{{model}}/b{{batch}}-{{math}}.log",
    conda:
        "../envs/jobs.yaml"
    threads: 1 - QUEUED
    resources:
        **on_a_node(its_job("plan")),
        gpu_queue=QUEUED,
    params:
        step=QUEUED_STEP,
        job=its_key("plan"),
    shell:
        "{params.step:q} confirm {params.job:q} 2> {log:q}"


rule mix:
    """Find the fastest precision of each boundary that the budget allows, and confirm that."""
    input:
        compiled,
        done("confirm"),
    output:
        f"{RUN}/mix/{{host}}/{{model}}/mixed/b{{batch}}-tf32.json",
    log:
        f"{RUN}/logs/mix/{{host}}/{{model}}/b{{batch}}.log",
    conda:
        "../envs/jobs.yaml"
    threads: 1 - QUEUED
    resources:
        **on_a_node(its_job("mixed", "tf32")),
        gpu_queue=QUEUED,
    params:
        step=QUEUED_STEP,
        job=its_key("mixed", "tf32"),
    shell:
        "{params.step:q} mix {params.job:q} 2> {log:q}"
