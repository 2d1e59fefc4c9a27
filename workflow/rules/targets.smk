# The rules that only a cluster's targets need.


rule identify:
    """Find which host a target's nodes are, on one of them."""
    output:
        f"{RUN}/identity.json",
    log:
        f"{RUN}/logs/identify.log",
    conda:
        "../envs/jobs.yaml"
    resources:
        **on_a_node(),
    params:
        step=STEP,
    shell:
        "{params.step:q} identify 2> {log:q}"


checkpoint plan:
    """Download the weights where the network is, and find the jobs that are due on that host."""
    input:
        f"{RUN}/identity.json",
    output:
        f"{RUN}/schedule.json",
    log:
        f"{RUN}/logs/plan.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    params:
        step=STEP,
    shell:
        "{params.step:q} plan 2> {log:q}"


rule bundle:
    """Run several jobs after one wait in the queue, each still in a process of its own."""
    input:
        before_its_stage,
    output:
        touch(f"{RUN}/bundle/{{host}}/{{stage}}-{{index}}.done"),
    log:
        f"{RUN}/logs/bundle/{{host}}/{{stage}}-{{index}}.log",
    conda:
        "../envs/jobs.yaml"
    resources:
        **on_a_node(its_bundle),
    params:
        step=STEP,
    shell:
        "{params.step:q} bundle {wildcards.host:q} {wildcards.stage} {wildcards.index} 2> {log:q}"


rule finish:
    """A target is done once its report is, or at once if nothing is due on it."""
    input:
        its_report,
    output:
        touch(f"{RUN}/finished"),
    log:
        f"{RUN}/logs/finish.log",
    localrule: True


rule verdict:
    """Fail if something that was asked for has no plan, once every target has published."""
    input:
        [f"{begun.folder}/{target}/finished" for target in begun.targets],
    output:
        touch(f"{begun.folder}/verdict.done"),
    log:
        f"{begun.folder}/logs/verdict.log",
    localrule: True
    conda:
        "../envs/jobs.yaml"
    params:
        step=[*PIPELINE, str(begun.folder)],
        targets=begun.targets,
    shell:
        "{params.step:q} verdict {params.targets:q} 2> {log:q}"
