#!/usr/bin/env bash
# Tunes a base commit and the working tree on this machine, and fails if the tree is worse.
#
#   gate.sh BASE CONFIG [FLAG OF COMPARE...] > summary.md
#
# Run it from the repository's root. CONFIG is a path within the repository.
set -euo pipefail
base=$1 config=$2
shift 2

work=$(mktemp -d)
trap 'rm -rf "$work"; git worktree prune' EXIT
git worktree add --quiet --detach "$work/checkout" "$base"

tunebench tune --config "$work/checkout/$config" --results "$work/base" >&2
tunebench tune --config "$config" --results "$work/change" >&2
(cd "$work" && tunebench compare base change --markdown "$@")
