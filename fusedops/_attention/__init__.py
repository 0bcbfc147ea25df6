"""The attention engine: records, routes, planning and backends. It imports none of the interfaces over it."""
