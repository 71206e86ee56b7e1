#!/bin/sh
# Both steps run at every `docker compose up`, and change only what is missing.
set -eu

migrate() {
    tool="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u temporal --db $1"
    $tool setup-schema -v 0.0
    $tool update-schema -d "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

# The server takes a while to listen, and then to learn of a new namespace.
patiently() {
    for _ in $(seq 60); do
        "$@" && return
        sleep 2
    done
    return 1
}

ensure_namespace() {
    temporal operator namespace describe --namespace "$TEMPORAL_NAMESPACE" > /dev/null 2>&1 ||
        temporal operator namespace create --namespace "$TEMPORAL_NAMESPACE" --retention 30d
}

case $1 in
schema)
    migrate temporal temporal
    migrate temporal_visibility visibility
    ;;
namespace)
    patiently ensure_namespace
    # Perdure would add these itself, but here three processes would do so at once.
    for name in PerdureChannel PerdureUser PerdureState; do
        patiently temporal operator search-attribute create \
            --namespace "$TEMPORAL_NAMESPACE" --name $name --type Keyword
    done
    ;;
esac
