-- How a claim ends. Every statement checks that the claim is still held. Where that check adds
-- zero, it is to keep the planner on the primary key.
--
-- "suspicion" counts the deaths of a worker that had the message in hand. It is negative while a
-- death would be this message's doing.

-- name: save
update or fail {schema}.ferryq_messages set extras = :extras, suspicion = :crashes
where seq = :seq and claim + 0 = :claim

-- name: held_among
select distinct abs(claim) from {schema}.ferryq_messages indexed by ferryq_claimed
where claim in (select value from json_each(:claims))

-- name: claims
-- An unclaimed message, such as one that has expired, counts as held under claim 0.
select seq, coalesce(claim, 0) from {schema}.ferryq_messages
where seq in (select value from json_each(:seqs))

-- name: fail
update or fail {schema}.ferryq_messages set
    state = :state, claim = null, suspicion = 0, attempts = :attempts,
    ready_at = :ready_at, expires_at = :expires_at,
    reason = :reason, cause = :cause, traceback = :traceback
where seq = :seq and coalesce(claim, 0) = :claim

-- name: release
update or fail {schema}.ferryq_messages set
    state = case when order_key is null then {ready} else {blocked} end,
    claim = null, suspicion = abs(suspicion)
where seq in (select value from json_each(:seqs))
    and claim + 0 in (select value from json_each(:claims))

-- name: restart_ttl
update or fail {schema}.ferryq_messages
set expires_at = max(expires_at, :now + expires_at - sent_at)
where seq in (select value from json_each(:seqs))
    and claim + 0 in (select value from json_each(:claims))

-- name: release_claims
update or fail {schema}.ferryq_messages set
    state = case when order_key is null then {ready} else {blocked} end,
    claim = null, suspicion = abs(suspicion)
where claim between :first and :last
returning queue, priority, order_key

-- name: recover_claims
update or fail {schema}.ferryq_messages set
    state = case when order_key is null then {ready} else {blocked} end,
    claim = null,
    attempts = attempts + case when suspicion < 0 then 1 else 0 end,
    reason = case when suspicion < 0 then :reason else reason end,
    suspicion = min(abs(suspicion) + 1, :most_crashes)
where claim between :first and :last
returning queue, priority, order_key
