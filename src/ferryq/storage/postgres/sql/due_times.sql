-- name: hold
-- The update changes nothing. It locks the row, and has it returned.
insert into {schema}.ferryq_moments as moment values (%(purpose)s, %(name)s, %(first)s)
on conflict (purpose, name) do update set due_at = moment.due_at
returning due_at

-- name: move
update {schema}.ferryq_moments set due_at = %(due_at)s
where purpose = %(purpose)s and name = %(name)s
