-- A running message is cancelled by negating its claim. As in settlement.sql, coalesce keeps the
-- planner on the primary key.

-- name: mark
-- Its id is given up, so that it can be sent again at once.
update {schema}.ferryq_messages set claim = -claim, id = null
where seq = any(%(seqs)s) and coalesce(claim, 0) > 0
returning seq

-- name: marked
select seq, -claim from {schema}.ferryq_messages
where claim between -%(last)s::bigint and -%(first)s::bigint

-- name: delete
delete from {schema}.ferryq_messages
where seq = any(%(seqs)s) and -coalesce(claim, 0) = any(%(claims)s)
returning seq, priority, attempts, suspicion, sent_at, ready_at, expires_at, claim, parts,
    tenant, kind, id, order_key, extras, null

-- name: delete_claims
delete from {schema}.ferryq_messages
where claim between -%(last)s::bigint and -%(first)s::bigint
returning queue, seq, priority, attempts, suspicion, sent_at, ready_at, expires_at, claim, parts,
    tenant, kind, id, order_key, extras, null
