-- name: merge
-- The key is left out, since whoever merges its rows goes on to free the one that is left.
select seq, priority, attempts, suspicion, sent_at, ready_at, expires_at, claim, parts,
    tenant, kind, id, null, extras, null
from {schema}.ferryq_debounce(%(queue)s, %(keys)s, %(now)s)

-- name: earlier
select seq from {schema}.ferryq_messages
where queue = %(queue)s and order_key = %(key)s and state < {dead} and seq + 0 < %(seq)s
