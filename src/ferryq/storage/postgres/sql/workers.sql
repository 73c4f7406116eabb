-- name: join
insert into {schema}.ferryq_workers values (%(id)s, %(until)s, %(details)s)
on conflict (id) do nothing

-- name: describe
update {schema}.ferryq_workers set details = %(details)s where id = %(id)s

-- name: lease_end
select expires_at from {schema}.ferryq_workers where id = %(id)s
for update

-- name: leave
delete from {schema}.ferryq_workers where id = %(id)s

-- name: all
select id, expires_at, details from {schema}.ferryq_workers

-- name: others_overdue
select id, expires_at from {schema}.ferryq_workers where id <> %(id)s and expires_at < %(now)s

-- name: still_held
-- Adding zero keeps the planner on the primary key.
select queue, {columns} from {schema}.ferryq_messages
where seq = %(seq)s and coalesce(claim, 0) = %(claim)s
