-- A key's messages lie in ferryq_keyed by state, and then in order. Seeing the number of the
-- blocked state, the planner may scan the index of all that wait instead, so a subquery hides it.
-- Adding zero keeps the planner on the primary key.
--
-- A user's open transaction may have cancelled or changed any waiting message, so workers skip
-- what is locked.

-- name: leave_turns
insert into {schema}.ferryq_turns (queue, order_key, priority)
select %(queue)s, * from unnest(%(keys)s::text[], %(priorities)s::smallint[])

-- name: take_turns
-- Given "queue =", the planner may sort every queue's turns by the primary key.
delete from {schema}.ferryq_turns where seq = any(array(
    select seq from {schema}.ferryq_turns where queue between %(queue)s and %(queue)s
    order by queue, priority desc, seq limit %(step)s for update skip locked
))
returning order_key

-- name: firsts
-- A message that is out stands in the way of the blocked ones.
select touched.value, coalesce(
    (
        select seq from {schema}.ferryq_messages
        where queue = %(queue)s and order_key = touched.value and state < {blocked}
        order by state, seq limit 1
    ),
    (
        select seq from {schema}.ferryq_messages
        where queue = %(queue)s and order_key = touched.value
            and state >= (select {blocked}) and state < {dead}
        order by state, seq limit 1
    )
) from unnest(%(keys)s::text[]) as touched (value)

-- name: free
update {schema}.ferryq_messages
set state = case when ready_at > %(now)s then {delayed} else {ready} end
where seq = any(array(
    select seq from {schema}.ferryq_messages where seq = any(%(seqs)s) and state + 0 = {blocked}
    for update skip locked
))
returning seq, state, priority

-- name: still_blocked
select order_key from {schema}.ferryq_messages where seq = any(%(seqs)s) and state + 0 = {blocked}

-- name: block
update {schema}.ferryq_messages set state = {blocked} where seq = any(%(seqs)s)

-- name: successors
select line.* from unnest(%(keys)s::text[]) as held (value), lateral (
    select seq, order_key, kind, priority, ready_at, suspicion, length(body)
    from {schema}.ferryq_messages
    where queue = %(queue)s and order_key = held.value
        and state >= (select {blocked}) and state < {dead}
    order by state, seq limit %(each)s
) line
order by seq

-- name: lock_blocked
select seq from {schema}.ferryq_messages
where seq = any(%(seqs)s) and state + 0 = {blocked}
for update skip locked

-- name: claim_successors
update {schema}.ferryq_messages set state = {running}, claim = %(claim)s
where seq = any(%(seqs)s) and state + 0 = {blocked}
    and exists (select 1 from {schema}.ferryq_messages
        where seq = %(head)s and coalesce(claim, 0) = %(claim)s)
returning {columns}
