def published_pages(wildcards):
    """They are no rule's output, so `snakemake --report` finds them among the target's inputs."""
    pages = sorted(begun.run_of(begun.targets[0]).store.root.glob("*/report.html"))
    # Snakemake would take a brace for a wildcard, and refuse to tune at all.
    pages = [page for page in pages if "{" not in str(page)]
    return [report(str(p), category="Hosts", labels={"host": p.parent.name}) for p in pages]
