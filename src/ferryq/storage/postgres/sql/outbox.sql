-- name: next_group
-- One probe of the index for each priority and destination, however long the backlog.
select priority, destination from {schema}.ferryq_outbox
where (priority, destination) < (%(priority)s, %(destination)s)
order by priority desc, destination desc limit 1

-- name: first_of_group
-- Given "destination =", the order is by seq alone, which invites the primary key.
select seq, leased_until, failures, length(body) + coalesce(length(stamp), 0)
from {schema}.ferryq_outbox
where priority = %(priority)s and destination between %(destination)s and %(destination)s
order by destination, seq limit %(most)s

-- name: lease
update {schema}.ferryq_outbox set leased_until = %(until)s where seq = any(%(seqs)s::bigint[])
returning seq, sent_at, failures, priority, destination, subscriptions, stamp, body

-- name: remove
delete from {schema}.ferryq_outbox where seq = any(%(seqs)s::bigint[]) and leased_until = %(until)s

-- name: count_failure
update {schema}.ferryq_outbox set failures = failures + 1
where seq = any(%(seqs)s::bigint[]) and leased_until = %(until)s

-- name: counts
select priority, count(*) from {schema}.ferryq_outbox
where destination = %(destination)s group by priority

-- name: any_sent_by
select 1 from {schema}.ferryq_outbox where sent_at <= %(time)s limit 1

-- name: discard
delete from {schema}.ferryq_outbox where destination = %(destination)s
