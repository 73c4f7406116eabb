-- How a claim ends. Every statement checks that the claim is still held. That check uses
-- coalesce to keep the planner on the primary key. Anything that proves the claim to be not null
-- invites it to read all claimed rows through their partial index, which statistics show as empty.
--
-- "suspicion" counts the deaths of a worker that had the message in hand. It is negative while a
-- death would be this message's doing.

-- name: save
update {schema}.ferryq_messages set extras = %(extras)s, suspicion = %(crashes)s
where seq = %(seq)s and coalesce(claim, 0) = %(claim)s

-- name: held_among
select distinct abs(claim) from {schema}.ferryq_messages where claim = any(%(claims)s)

-- name: claims
-- An unclaimed message, such as one that has expired, counts as held under claim 0.
select seq, coalesce(claim, 0) from {schema}.ferryq_messages where seq = any(%(seqs)s)
for update

-- name: fail
update {schema}.ferryq_messages set
    state = %(state)s, claim = null, suspicion = 0, attempts = %(attempts)s,
    ready_at = %(ready_at)s, expires_at = %(expires_at)s,
    reason = %(reason)s, cause = %(cause)s, traceback = %(traceback)s
where seq = %(seq)s and coalesce(claim, 0) = %(claim)s

-- name: release
update {schema}.ferryq_messages set
    state = case when order_key is null then {ready} else {blocked} end,
    claim = null, suspicion = abs(suspicion)
where seq = any(%(seqs)s)
    and coalesce(claim, 0) = any(%(claims)s)

-- name: restart_ttl
update {schema}.ferryq_messages
set expires_at = greatest(expires_at, %(now)s + expires_at - sent_at)
where seq = any(%(seqs)s)
    and coalesce(claim, 0) = any(%(claims)s)

-- name: release_claims
update {schema}.ferryq_messages set
    state = case when order_key is null then {ready} else {blocked} end,
    claim = null, suspicion = abs(suspicion)
where claim between %(first)s and %(last)s
returning queue, priority, order_key

-- name: recover_claims
update {schema}.ferryq_messages set
    state = case when order_key is null then {ready} else {blocked} end,
    claim = null,
    attempts = attempts + case when suspicion < 0 then 1 else 0 end,
    reason = case when suspicion < 0 then %(reason)s else reason end,
    suspicion = least(abs(suspicion) + 1, %(most_crashes)s)
where claim between %(first)s and %(last)s
returning queue, priority, order_key
